package shop;

import static java.util.concurrent.TimeUnit.MILLISECONDS;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.file.Path;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.Semaphore;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;
import org.springframework.cache.CacheManager;
import snowshed.spring.SnowshedException;

@Timeout(120)
class ConnectionTest {
    @TempDir
    Path folder;

    private static String read(String... settings) throws Exception {
        try (var context = Bare.start(settings)) {
            return context.getBean(Shop.Films.class).plain(1, () -> "Alien");
        }
    }

    private static void evict(String... settings) {
        try (var context = Bare.start(settings)) {
            context.getBean(Shop.Films.class).evict(1);
        }
    }

    private static String codeOf(Executable call) {
        return assertThrows(SnowshedException.class, call).getCode();
    }

    private static String traceOf(Executable call) {
        var trace = new StringWriter();
        assertThrows(RuntimeException.class, call).printStackTrace(new PrintWriter(trace));
        return trace.toString();
    }

    @Test
    void callsOutliveARestartOfTheServerButAnEvictionSaysThatItFailed() throws Exception {
        Node first = Node.serve(folder, 0, "");
        try (var context = Bare.start("--snowshed.cache.url=" + first.url())) {
            var films = context.getBean(Shop.Films.class);
            assertEquals("old", films.plain(1, () -> {
                first.close();
                return "old";
            }));
            assertEquals("direct", films.plain(1, () -> films.sync(2, () -> "direct")));
            assertEquals("CONNECTION", codeOf(() -> films.evict(2)));
            for (String title : new String[] {"new", "after a restart that nobody saw"}) {
                try (Node next = Node.serve(folder, first.port(), "")) {
                    assertEquals(first.url(), next.url());
                    assertEquals(title, films.plain(1, () -> title));
                    assertEquals(title, films.plain(1, () -> "not cached"));
                }
            }
        }
    }

    @Test
    void withNoServerOnlySixteenLoadsRunAtOnce() throws Exception {
        Node node = Node.serve(folder, 0, "");
        node.close();
        try (var context = Bare.start("--snowshed.cache.url=" + node.url())) {
            var films = context.getBean(Shop.Films.class);
            var started = new Semaphore(0);
            var load = new CompletableFuture<String>();
            var calls = IntStream.range(0, 40).mapToObj(key -> films.future(key, () -> {
                started.release();
                return load;
            })).toList();
            started.acquire(16);
            assertFalse(started.tryAcquire(200, MILLISECONDS));
            load.complete("Alien");
            calls.forEach(call -> assertEquals("Alien", call.join()));
        }
    }

    @Test
    void aServerThatFreezesIsPassedByAndGetsTheEvictionsThatItMissed() throws Exception {
        try (var node = Node.serve(folder, 0, "");
                var context = Bare.start("--snowshed.cache.url=" + node.url(), "--snowshed.cache.timeout=10m")) {
            var films = context.getBean(Shop.Films.class);
            films.plain("evicted", () -> "old");
            films.plain("kept", () -> "old");
            node.signal("STOP");
            while (!films.plain("kept", () -> "direct").equals("direct")) {
                Thread.sleep(20);
            }
            assertEquals("CONNECTION", codeOf(() -> films.evict("evicted")));
            node.signal("CONT");
            while (films.plain("kept", () -> "direct").equals("direct")
                    || films.plain("evicted", () -> "new").equals("old")) {
                Thread.sleep(20);
            }
            assertEquals("new", films.plain("evicted", () -> "not cached"));
        }
    }

    @Test
    void aWaitEndsAtTheTimeout() throws Exception {
        try (var node = Node.serve(folder, 0, "");
                var patient = Bare.start("--snowshed.cache.url=" + node.url());
                var hasty = Bare.start("--snowshed.cache.url=" + node.url(), "--snowshed.cache.timeout=1s")) {
            Executable waiter = () -> hasty.getBean(Shop.Films.class).plain(1, () -> "not waited for");
            assertEquals("TIMEOUT", patient.getBean(Shop.Films.class)
                    .plain(1, () -> CompletableFuture.supplyAsync(() -> codeOf(waiter)).join()));
        }
    }

    @Test
    void mistakesAreNamedAndShowNoToken() throws Exception {
        try (var node = Node.serve(folder, 0, ""); var context = Bare.start("--snowshed.cache.url=" + node.url())) {
            String wrong = traceOf(() -> read("--snowshed.cache.url=redis://:hunter2@127.0.0.1:" + node.port()));
            assertTrue(wrong.contains("WRONGPASS"), wrong);
            String malformed = traceOf(
                    () -> read("--snowshed.cache.url=redis://:hunter2 @127.0.0.1", "--logging.level.root=off"));
            assertTrue(malformed.contains("URL must be like"), malformed);
            assertFalse((wrong + malformed).contains("hunter2"));
            assertEquals("NOAUTH", codeOf(() -> read("--snowshed.cache.url=redis://127.0.0.1:" + node.port())));
            var unknown = context.getBean(CacheManager.class).getCache("flim");
            assertTrue(traceOf(() -> unknown.get(1, () -> "Alien")).contains("flim"));
        }
    }

    @Test
    void tlsChecksTheServersCertificateAndName() throws Exception {
        String request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout key.pem "
                + "-out cert.pem -subj /CN=test -addext subjectAltName=DNS:localhost";
        assertEquals(0, new ProcessBuilder(request.split(" ")).directory(folder.toFile()).start().waitFor());
        String trust = "--spring.ssl.bundle.pem.own.truststore.certificate=file:" + folder.resolve("cert.pem");
        String bundle = "--snowshed.cache.ssl-bundle=own";
        try (var node = Node.serve(folder, 0, "[server]\ntls = { cert = 'cert.pem', key = 'key.pem' }")) {
            String named = "--snowshed.cache.url=rediss://app" + Node.LOGIN + "localhost:" + node.port();
            evict(named, trust, bundle);
            assertTrue(traceOf(() -> evict(named)).contains("certification path"));
            String misnamed = named.replace("localhost", "127.0.0.1");
            assertTrue(traceOf(() -> evict(misnamed, trust, bundle)).contains("No subject alternative names"));
        }
    }
}
