package snowshed.spring;

import java.sql.Connection;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Savepoint;
import java.sql.Statement;
import java.util.Collection;
import java.util.HashSet;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import java.util.stream.Collectors;
import org.hibernate.engine.spi.SessionImplementor;
import org.springframework.jdbc.datasource.ConnectionHolder;
import org.springframework.orm.jpa.EntityManagerHolder;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.util.ClassUtils;
import snowshed.spring.Evictions.Eviction;

/** What this thread's transaction means for loads and evictions. */
final class Transactions {
    private static final boolean HAS_JDBC = isPresent("org.springframework.jdbc.datasource.ConnectionHolder");
    private static final boolean HAS_JPA = isPresent("org.springframework.orm.jpa.EntityManagerHolder")
            && isPresent("jakarta.persistence.EntityManager");
    private static final boolean HAS_HIBERNATE = isPresent("org.hibernate.Session");

    private Transactions() {
    }

    /**
     * Whether a load that starts now reads only what is committed, and all of that; and whether this thread can wait
     * for another's load. A transaction may see its own writes or an older snapshot, and an open EntityManager gives
     * back the entities that it read before. Either may hold the pooled connection that the other's load needs.
     */
    static boolean mayClaim() {
        return !TransactionSynchronizationManager.isActualTransactionActive()
                && !TransactionSynchronizationManager.isSynchronizationActive()
                && !(HAS_JPA && Jpa.isInUse());
    }

    /** Whether this thread is in a transaction that reads what a new one would, if a load starts now. */
    static boolean mayClaimInside() {
        return readsLatestCommits(true);
    }

    /** Whether that still holds now that the load has ended, since its method may have written. */
    static boolean mayFillInside() {
        try {
            return readsLatestCommits(false);
        } catch (RuntimeException error) {
            // Hibernate's search for changes can fail as a flush would. That error is the commit's to throw.
            return false;
        }
    }

    /** Any resource but its connection and EntityManager may keep earlier results, as a MyBatis session does. */
    private static boolean readsLatestCommits(boolean isBeforeLoad) {
        Pending pending = pending();
        List<Object> resources = TransactionSynchronizationManager.getResourceMap().values().stream()
                .filter(resource -> !(HAS_JPA && Jpa.addsNothing(resource, isBeforeLoad))).toList();
        return HAS_JDBC && pending != null && pending.isEmpty() && resources.size() == 1
                && Jdbc.readsLatestCommits(resources.get(0));
    }

    /** The evictions that wait for this thread's transaction, or null if it has none. */
    static Pending pending() {
        if (!TransactionSynchronizationManager.isActualTransactionActive()
                || !TransactionSynchronizationManager.isSynchronizationActive()) {
            return null;
        }
        for (TransactionSynchronization each : TransactionSynchronizationManager.getSynchronizations()) {
            if (each instanceof Pending pending) {
                return pending;
            }
        }
        var pending = new Pending();
        TransactionSynchronizationManager.registerSynchronization(pending);
        return pending;
    }

    private static boolean isPresent(String name) {
        return ClassUtils.isPresent(name, Transactions.class.getClassLoader());
    }

    /** The evictions of one transaction. A future that was made in it may add more from another thread. */
    static final class Pending implements TransactionSynchronization {
        private final Set<Eviction> evictions = new LinkedHashSet<>();
        private final Set<String> endedTags = new HashSet<>();
        private boolean hasEnded;
        private RuntimeException failure;

        synchronized void add(Eviction eviction) {
            if (!hasEnded) {
                evictions.add(eviction);
                endedTags.add(eviction.key() == null ? eviction.cache().tag() : eviction.key());
            }
        }

        synchronized boolean isEmpty() {
            return evictions.isEmpty();
        }

        /** Whether they will end a value that has these tags. */
        synchronized boolean ends(Collection<String> tags) {
            return tags.stream().anyMatch(endedTags::contains);
        }

        /** First, so that whatever else follows the commit reads new values. */
        @Override
        public int getOrder() {
            return HIGHEST_PRECEDENCE;
        }

        /** A failure is thrown last, since Spring skips the callbacks that come after one that throws. */
        @Override
        public void beforeCompletion() {
            TransactionSynchronizationManager.registerSynchronization(new TransactionSynchronization() {
                @Override
                public void afterCommit() {
                    send(false);
                    throwFailure();
                }
            });
        }

        @Override
        public void afterCommit() {
            send(false);
        }

        /** Also after a rollback: the method may have committed in a transaction of its own. Spring logs a failure. */
        @Override
        public void afterCompletion(int status) {
            send(true);
            throwFailure();
        }

        private void send(boolean isLast) {
            List<Eviction> due;
            synchronized (this) {
                due = List.copyOf(evictions);
                evictions.clear();
                endedTags.clear();
                hasEnded = isLast;
            }
            due.stream().collect(Collectors.groupingBy(Eviction::cache)).forEach((cache, ofCache) -> {
                try {
                    cache.sendDeferred(ofCache);
                } catch (RuntimeException error) {
                    failure = error;
                }
            });
        }

        private void throwFailure() {
            RuntimeException error = failure;
            failure = null;
            if (error != null) {
                throw error;
            }
        }
    }

    /** A class of its own, so that it is only loaded where there is Spring JDBC. */
    private static final class Jdbc {
        /** PostgreSQL gives a transaction its id when it first writes or locks a row. */
        private static final String QUESTION = "SELECT current_setting('transaction_isolation') = 'read committed' "
                + "AND txid_current_if_assigned() IS NULL AND NOT pg_is_in_recovery()";

        static boolean readsLatestCommits(Object resource) {
            try {
                return resource instanceof ConnectionHolder holder && holder.getConnectionHandle() != null
                        && holder.getConnection().getMetaData().getDatabaseProductName().equals("PostgreSQL")
                        && ask(holder.getConnection());
            } catch (SQLException error) {
                return false;
            }
        }

        /** Other databases go by that name too, and there the question must not abort the caller's transaction. */
        private static boolean ask(Connection connection) throws SQLException {
            Savepoint before = connection.setSavepoint();
            try (Statement statement = connection.createStatement();
                    ResultSet answer = statement.executeQuery(QUESTION)) {
                return answer.next() && answer.getBoolean(1);
            } catch (SQLException error) {
                connection.rollback(before);
                return false;
            } finally {
                connection.releaseSavepoint(before);
            }
        }
    }

    /** A class of its own, so that it is only loaded where there is JPA. */
    private static final class Jpa {
        static boolean isInUse() {
            return TransactionSynchronizationManager.getResourceMap().values().stream().anyMatch(resource ->
                    resource instanceof EntityManagerHolder holder && !isKnownToBeUnused(holder));
        }

        /** Whether it is an EntityManager with no entities before a load, or no unwritten changes after one. */
        static boolean addsNothing(Object resource, boolean isBeforeLoad) {
            return resource instanceof EntityManagerHolder holder
                    && HAS_HIBERNATE && holder.getEntityManager().getDelegate() instanceof SessionImplementor session
                    && (isBeforeLoad ? session.getStatistics().getEntityCount() == 0 : !session.isDirty());
        }

        private static boolean isKnownToBeUnused(EntityManagerHolder holder) {
            return HAS_HIBERNATE && holder.getEntityManager().getDelegate() instanceof SessionImplementor session
                    && session.getStatistics().getEntityCount() == 0
                    && !session.getJdbcCoordinator().getLogicalConnection().isPhysicallyConnected();
        }
    }
}
