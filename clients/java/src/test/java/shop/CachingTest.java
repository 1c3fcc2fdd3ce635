package shop;

import static org.junit.jupiter.api.Assertions.assertDoesNotThrow;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertSame;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.persistence.EntityManager;
import jakarta.persistence.EntityManagerFactory;
import java.io.IOException;
import java.io.InvalidClassException;
import java.io.ObjectInputStream;
import java.io.Serializable;
import java.net.URI;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutionException;
import java.util.concurrent.FutureTask;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.junit.jupiter.api.AfterAll;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import org.springframework.cache.Cache;
import org.springframework.cache.CacheManager;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.jdbc.core.JdbcTemplate;
import org.springframework.jdbc.support.JdbcTransactionManager;
import org.springframework.orm.jpa.EntityManagerFactoryUtils;
import org.springframework.orm.jpa.EntityManagerHolder;
import org.springframework.transaction.PlatformTransactionManager;
import org.springframework.transaction.TransactionDefinition;
import org.springframework.transaction.TransactionStatus;
import org.springframework.transaction.interceptor.TransactionAspectSupport;
import org.springframework.transaction.support.DefaultTransactionDefinition;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.transaction.support.TransactionTemplate;
import snowshed.spring.SnowshedException;

/** The annotations in a Spring Boot application, on the PostgreSQL that DATABASE_URL names. */
@Timeout(120)
class CachingTest {
    private static final long ID = 1;

    private static Node node;
    private static ConfigurableApplicationContext shop;
    private static Shop.Films films;
    private static JdbcTemplate database;
    private static PlatformTransactionManager transactions;

    private final AtomicInteger loads = new AtomicInteger();

    @BeforeAll
    static void open(@TempDir Path folder) throws IOException {
        node = Node.serve(folder, 0, "");
        URI url = URI.create(System.getenv("DATABASE_URL"));
        String[] login = url.getUserInfo().split(":", 2);
        shop = Shop.start("--snowshed.cache.url=" + node.url(),
                "--spring.datasource.url=jdbc:postgresql://" + url.getHost() + ":" + url.getPort() + url.getPath(),
                "--spring.datasource.username=" + login[0], "--spring.datasource.password=" + login[1]);
        films = shop.getBean(Shop.Films.class);
        database = shop.getBean(JdbcTemplate.class);
        transactions = shop.getBean(PlatformTransactionManager.class);
        database.execute("DROP TABLE IF EXISTS film; CREATE TABLE film AS SELECT 1::bigint id, '' title");
    }

    @AfterAll
    static void close() {
        shop.close();
        node.close();
    }

    @BeforeEach
    void reset() {
        update("old");
        films.evict(ID);
    }

    private String select() {
        loads.incrementAndGet();
        return database.queryForObject("SELECT title FROM film", String.class);
    }

    private static String update(String title) {
        database.update("UPDATE film SET title = ?", title);
        return title;
    }

    private static Void change(String title) {
        update(title);
        films.evict(ID);
        return null;
    }

    private String read() throws Exception {
        return films.plain(ID, this::select);
    }

    private static <T> T read(boolean sync, Callable<T> body) throws Exception {
        return sync ? films.sync(ID, body) : films.plain(ID, body);
    }

    private static <T> FutureTask<T> onAnotherThread(Callable<T> action) {
        var task = new FutureTask<>(action);
        new Thread(task).start();
        return task;
    }

    private static <T> T elsewhere(Callable<T> action) throws Exception {
        return onAnotherThread(action).get();
    }

    private static TransactionStatus begin() {
        return transactions.getTransaction(TransactionDefinition.withDefaults());
    }

    private void assertCached(String title) throws Exception {
        assertEquals(title, elsewhere(() -> films.plain(ID, () -> "not cached")));
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aValueOrANullIsLoadedOnceAndAgainAfterItsEviction(boolean sync) throws Exception {
        for (String title : new String[] {"Größe", null, "new"}) {
            change(title);
            assertEquals(title, read(sync, this::select));
            assertEquals(title, read(sync, this::select));
        }
        assertEquals(3, loads.get());
    }

    @Test
    void anOptionalIsCachedEmptyOrNot() throws Exception {
        for (String title : new String[] {null, "new"}) {
            change(title);
            assertEquals(Optional.ofNullable(title), films.optional(ID, this::select));
            assertEquals(Optional.ofNullable(title), films.optional(ID, this::select));
        }
        assertEquals(2, loads.get());
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void anEvictionDuringASlowLoadLeavesNoStaleValue(boolean sync) throws Exception {
        for (Runnable evict : new Runnable[] {() -> films.evict(ID), films::evictAll}) {
            change("old");
            assertEquals("old", read(sync, () -> {
                String title = select();
                elsewhere(() -> {
                    update("new");
                    evict.run();
                    return null;
                });
                return title;
            }));
            assertEquals("new", read());
            assertCached("new");
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aMethodThatThrowsFreesItsClaimAndEachCallerGetsItsOwnError(boolean sync) throws Exception {
        for (Exception error : new Exception[] {new IOException(), new IllegalStateException(), new IOException()}) {
            assertSame(error, assertThrows(Exception.class, () -> read(sync, () -> {
                throw error;
            })));
        }
        assertEquals("old", elsewhere(this::read));
        assertCached("old");
    }

    @Test
    void aResultThatUnlessTurnsDownFreesItsClaim() throws Exception {
        assertEquals("draft", films.unlessDraft(ID, () -> "draft"));
        assertEquals("old", elsewhere(() -> films.unlessDraft(ID, this::select)));
        assertCached("old");
    }

    @Test
    void allEntriesEndsTheValuesAndNullsOfOneCache() throws Exception {
        read();
        films.plain("unmade", () -> null);
        films.narrow("other", () -> "kept");
        films.evictAll();
        assertEquals("new", films.plain(ID, () -> "new"));
        assertEquals("made", films.plain("unmade", () -> "made"));
        assertEquals("kept", films.narrow("other", () -> "lost"));
    }

    @Test
    void aPutThatIsOvertakenByAnotherLeavesNoStaleValue() throws Exception {
        read();
        assertEquals("first", films.put(ID, () -> {
            update("first");
            elsewhere(() -> films.put(ID, () -> update("second")));
            assertEquals("second", elsewhere(this::read));
            return "first";
        }));
        assertEquals("second", read());
    }

    @ParameterizedTest
    @ValueSource(strings = {"evict", "allEntries", "put"})
    void anEvictionWaitsForTheCommitButItsOwnTransactionSeesIt(String how) throws Exception {
        read();
        TransactionStatus transaction = begin();
        update("new");
        switch (how) {
            case "evict" -> films.evict(ID);
            case "allEntries" -> films.evictAll();
            default -> films.put(ID, () -> "new");
        }
        assertEquals("new", read());
        assertCached("old");
        transactions.commit(transaction);
        assertEquals("new", read());
    }

    @Test
    void aRollbackLosesNoEvictionOfAnInnerTransactionThatCommitted() throws Exception {
        read();
        TransactionStatus transaction = begin();
        assertEquals("old", films.plain(ID, () -> "not cached"));
        films.evictInOwnTransaction(ID, () -> update("new"));
        transactions.rollback(transaction);
        assertEquals("new", read());
    }

    @Test
    void anEvictionByAFutureAlsoFollowsTheCallersCommit() throws Exception {
        read();
        TransactionStatus transaction = begin();
        update("new");
        var work = new CompletableFuture<String>();
        var done = films.evictWhenDone(ID, work);
        elsewhere(() -> work.complete(""));
        done.get();
        assertEquals("old", elsewhere(this::read));
        assertEquals(2, loads.get());
        transactions.commit(transaction);
        assertEquals("new", read());
    }

    @Test
    void anEvictionThatFailsAfterTheCommitIsThrownOnceAllElseIsDone() throws Exception {
        read();
        TransactionStatus transaction = begin();
        films.evictFromUnknownCache(ID);
        change("new");
        var seenAfterCommit = new CompletableFuture<String>();
        TransactionSynchronizationManager.registerSynchronization(new TransactionSynchronization() {
            @Override
            public void afterCommit() {
                seenAfterCommit.complete(assertDoesNotThrow(() -> elsewhere(CachingTest.this::read)));
            }
        });
        assertEquals("ERR", assertThrows(SnowshedException.class, () -> transactions.commit(transaction)).getCode());
        assertEquals("new", seenAfterCommit.getNow("never called"));
    }

    @Test
    void aCallerThatHoldsAPooledConnectionWaitsForNoLoad() throws Exception {
        var factory = shop.getBean(EntityManagerFactory.class);
        Callable<String> inView = () -> {
            try (EntityManager entities = factory.createEntityManager()) {
                TransactionSynchronizationManager.bindResource(factory, new EntityManagerHolder(entities));
                transactions.commit(begin());
                return read();
            }
        };
        var supports = new TransactionTemplate(transactions);
        supports.setPropagationBehavior(TransactionDefinition.PROPAGATION_SUPPORTS);
        Callable<String> inScope = () -> supports.execute(status -> select() + assertDoesNotThrow(() -> read()));
        assertEquals("oldoldold", films.plain(ID, () -> elsewhere(inView) + elsewhere(inScope)));
    }

    @Test
    void aConditionThatFailsPassesTheCacheBy() throws Exception {
        for (long key : new long[] {ID, ID, -ID, -ID}) {
            assertEquals("old", films.ifPositive(key, this::select));
        }
        assertEquals(3, loads.get());
    }

    @Test
    void aValueEndsWithThoseThatItWasBuiltFromAtAnyDepth() throws Exception {
        Callable<String> card = () -> films.page("card", () -> "[" + read() + "]");
        Callable<String> home = () -> films.page("home", () -> "<" + card.call() + ">");
        String title = "";
        for (Runnable evict : new Runnable[] {() -> films.evict(ID), films::evictAll}) {
            for (Callable<String> readFirst : List.of(home, card, this::read)) {
                title = update(title + "a");
                evict.run();
                readFirst.call();
                assertEquals("<[" + title + "]>", home.call());
                assertEquals("<[" + title + "]>", films.page("home", () -> "not cached"));
            }
        }
    }

    private static CompletableFuture<String> later(boolean sync, Supplier<CompletableFuture<String>> body) {
        return sync ? films.syncFuture(ID, body) : films.future(ID, body);
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void callersOfAFutureAreNotBlockedAndShareOneLoad(boolean sync) throws Exception {
        for (String title : new String[] {"Alien", null}) {
            films.evict(ID);
            var load = new CompletableFuture<String>();
            var calls = Stream.generate(() -> later(sync, () -> {
                loads.incrementAndGet();
                return load;
            })).limit(200).toList();
            load.complete(title);
            for (var call : calls) {
                assertEquals(title, call.get());
            }
            assertCached(title);
        }
        assertEquals(2, loads.get());
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void anEvictionBeforeAFutureCompletesLeavesNoStaleValue(boolean sync) throws Exception {
        var started = new CompletableFuture<Void>();
        var load = new CompletableFuture<String>();
        var call = later(sync, () -> {
            started.complete(null);
            return load;
        });
        started.get();
        change("new");
        load.complete("old");
        assertEquals("old", call.get());
        assertEquals("new", read());
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aFutureThatFailsOrIsMadeInATransactionStoresNothing(boolean sync) throws Exception {
        var error = new IllegalStateException();
        Supplier<CompletableFuture<String>> throwing = () -> {
            throw error;
        };
        for (var call : List.of(later(sync, throwing), later(sync, () -> CompletableFuture.failedFuture(error)))) {
            assertSame(error, assertThrows(ExecutionException.class, call::get).getCause());
        }
        assertEquals("draft", films.future(ID, () -> CompletableFuture.completedFuture("draft")).get());
        TransactionStatus transaction = begin();
        update("undone");
        assertEquals("undone", later(sync, () -> CompletableFuture.completedFuture(select())).get());
        transactions.rollback(transaction);
        assertEquals("old", read());
    }

    @Test
    void aMonoIsRefused() {
        assertTrue(assertThrows(UnsupportedOperationException.class, () -> films.mono(ID).block())
                .getMessage().contains("Mono"));
    }

    @Test
    void aCrowdThatWaitsForOneKeyLeavesRoomForOthersAndForItsOwnInnerLoads() throws Exception {
        var crowd = new ArrayList<CompletableFuture<String>>();
        assertEquals("inner", films.plain(ID, () -> {
            for (int caller = 0; caller < 200; caller++) {
                crowd.add(elsewhere(() -> films.future(ID, () -> CompletableFuture.completedFuture("not cached"))));
            }
            assertEquals("other", elsewhere(() -> films.page("other", () -> "other")));
            return films.page("inner", () -> "inner");
        }));
        crowd.forEach(call -> assertEquals("inner", call.join()));
    }

    @Test
    void anEvictionThatFollowsTheCommitIsNotLost() throws Exception {
        read();
        TransactionStatus transaction = begin();
        update("new");
        TransactionSynchronizationManager.registerSynchronization(new TransactionSynchronization() {
            @Override
            public void afterCommit() {
                films.evict(ID);
            }
        });
        transactions.commit(transaction);
        assertEquals("new", read());
    }

    @Test
    void anEvictionBeforeTheMethodIsMadeAgainAfterItsCommit() throws Exception {
        read();
        films.evictBefore(ID, () -> {
            update("new");
            assertEquals("old", elsewhere(this::read));
            return null;
        });
        assertEquals("new", read());
        assertEquals(3, loads.get());
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aLoadThatMayBeRolledBackIsNotStored(boolean sync) throws Exception {
        TransactionStatus transaction = begin();
        update("undone");
        assertEquals("undone", read(sync, this::select));
        assertEquals("old", elsewhere(this::read));
        transactions.rollback(transaction);
        assertCached("old");
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aLoadFromAnOlderSnapshotIsNotStored(boolean sync) throws Exception {
        var snapshot = new DefaultTransactionDefinition();
        snapshot.setIsolationLevel(TransactionDefinition.ISOLATION_REPEATABLE_READ);
        snapshot.setReadOnly(true);
        TransactionStatus transaction = transactions.getTransaction(snapshot);
        select();
        elsewhere(() -> change("new"));
        assertEquals("old", read(sync, this::select));
        transactions.commit(transaction);
        assertEquals("new", read());
    }

    private static <T> T inTransaction(Callable<T> action) throws Exception {
        TransactionStatus transaction = begin();
        try {
            return action.call();
        } finally {
            transactions.rollback(transaction);
        }
    }

    private static String findEntity() {
        return entities().find(Film.class, ID).title;
    }

    private static EntityManager entities() {
        return EntityManagerFactoryUtils.getTransactionalEntityManager(shop.getBean(EntityManagerFactory.class));
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aLoadInATransactionThatHasOnlyReadIsStored(boolean sync) throws Exception {
        Cache cache = shop.getBean(CacheManager.class).getCache("film");
        // A transaction waits only so long for its claim, which a slow machine may pass.
        for (int tries = 0; tries < 10 && cache.get(ID) == null; tries++) {
            update("old");
            assertEquals("new", inTransaction(() -> {
                select();
                elsewhere(() -> change("new"));
                return read(sync, CachingTest::findEntity);
            }));
        }
        assertCached("new");
    }

    @Test
    void aLoadInATransactionIsNotStoredIfItWritesOrIsGivenEarlierResults() throws Exception {
        assertEquals("undone", inTransaction(() -> films.plain(ID, () -> update("undone"))));
        assertEquals("unflushed", inTransaction(() ->
                films.plain(ID, () -> entities().find(Film.class, ID).title = "unflushed")));
        assertEquals("old", inTransaction(() -> {
            findEntity();
            elsewhere(() -> update("new"));
            return films.plain(ID, CachingTest::findEntity);
        }));
        assertEquals("kept", inTransaction(() -> {
            TransactionSynchronizationManager.bindResource("another library", "its session");
            try {
                return films.plain(ID, () -> "kept");
            } finally {
                TransactionSynchronizationManager.unbindResource("another library");
            }
        }));
        assertEquals("new", read());
    }

    @Test
    void aTransactionGivesUpOnALoadThatWaitsForItAndLeavesNoClaimBehind() throws Exception {
        assertEquals("draft", films.unlessDraft(ID, () ->
                elsewhere(() -> inTransaction(() -> films.plain(ID, () -> "draft")))));
        assertEquals("old", read());
    }

    @Test
    void aTransactionIsGivenNoValueThatWasBuiltFromAKeyThatItEvicted() throws Exception {
        Callable<String> page = () -> films.page("built", this::read);
        assertEquals("old", page.call());
        assertEquals("new", inTransaction(() -> {
            change("new");
            return page.call();
        }));
    }

    @Test
    void aMethodWithItsOwnTransactionIsCachedUnlessThatIsRolledBack() throws Exception {
        assertEquals("undone", films.transactional(ID, () -> {
            TransactionAspectSupport.currentTransactionStatus().setRollbackOnly();
            return update("undone");
        }));
        assertEquals("old", films.transactional(ID, this::select));
        assertCached("old");
    }

    @Test
    void aRollbackByTheApplicationsOwnTransactionManagerStoresNothing() throws Exception {
        var manager = new JdbcTransactionManager(database.getDataSource());
        shop.getAutowireCapableBeanFactory().initializeBean(manager, "secondManager");
        assertEquals("undone", films.plain(ID, () -> new TransactionTemplate(manager).execute(status -> {
            status.setRollbackOnly();
            return update("undone");
        })));
        assertEquals("old", read());
    }

    @Test
    void aLoadIsStoredOnlyWhileTheOpenEntityManagerHoldsNoEntities() throws Exception {
        var factory = shop.getBean(EntityManagerFactory.class);
        // As open-in-view does for each request.
        try (EntityManager entities = factory.createEntityManager()) {
            TransactionSynchronizationManager.bindResource(factory, new EntityManagerHolder(entities));
            Callable<String> find = () -> entities.find(Film.class, ID).title;
            assertEquals("old", films.plain(ID, find));
            assertCached("old");
            elsewhere(() -> change("new"));
            assertEquals("old", films.plain(ID, find));
        } finally {
            TransactionSynchronizationManager.unbindResource(factory);
        }
        assertEquals("new", read());
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aMethodMayCallAnotherThatHasTheSameKey(boolean sync) throws Exception {
        assertEquals("old", read(sync, () -> read(sync, this::select)));
        assertCached("old");
    }

    @Test
    void anInnerLoadRunsOnTheOuterOnesPermitIfItGetsNoneAndAnyOtherIsRefused() throws Exception {
        assertEquals("inner", films.narrow("outer", () -> {
            var refused = elsewhere(() -> assertThrows(SnowshedException.class, () -> films.narrow("third", () -> "")));
            assertEquals("OVERLOADED", refused.getCode());
            return films.narrow("inner", () -> "inner");
        }));
    }

    @Test
    void theApplicationsOwnGetClaimsNothingAndItsPutEvicts() throws Exception {
        Cache cache = shop.getBean(CacheManager.class).getCache("film");
        films.put("unrelated", () -> {
            assertNull(cache.get(ID));
            assertEquals("old", elsewhere(this::read));
            assertEquals("old", cache.get(ID, String.class));
            cache.put(ID, "unchecked");
            return "";
        });
        assertNull(cache.get(ID));
    }

    /** It is stored, but can't be read back, as after a change to its class. */
    static final class Outdated implements Serializable {
        private static final long serialVersionUID = 1;

        private void readObject(ObjectInputStream input) throws IOException {
            throw new InvalidClassException("changed");
        }
    }

    @ParameterizedTest
    @ValueSource(booleans = {false, true})
    void aValueThatNoLongerDeserializesIsAMiss(boolean sync) throws Exception {
        read(sync, Outdated::new);
        assertEquals("old", read(sync, this::select));
        assertCached("old");
    }

    @Test
    void aValueThatCannotBeStoredIsAnErrorAndFreesItsClaim() throws Exception {
        assertTrue(assertThrows(IllegalArgumentException.class, () -> films.plain(ID, Object::new))
                .getMessage().contains("Serializable"));
        assertTrue(assertThrows(IllegalArgumentException.class, () -> films.sync(ID, () -> new byte[16 << 20]))
                .getMessage().contains("16 MiB"));
        assertEquals("old", elsewhere(this::read));
    }

    @Test
    void keysThatPrintAlikeOrAreLongHaveTheirOwnValues() throws Exception {
        assertEquals("a, b|c", films.joined("a, b", "c"));
        assertEquals("a|b, c", films.joined("a", "b, c"));
        String longText = "é".repeat(2000);
        assertEquals(longText + "|1", films.joined(longText, "1"));
        assertEquals(longText + "|2", films.joined(longText, "2"));
        assertThrows(IllegalArgumentException.class, () -> films.plain(new Object(), this::select));
    }
}
