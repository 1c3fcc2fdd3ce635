package shop;

import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.Collections;
import java.util.concurrent.Callable;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.Executors;

/**
 * One of several processes. For each line of its input, which names a method, 50 threads call that with one key. A load
 * runs until the next line gives it its value.
 */
public final class Worker {
    private static final int CALLERS = 50;

    private Worker() {
    }

    public static void main(String[] settings) throws Exception {
        var input = new BufferedReader(new InputStreamReader(System.in));
        var threads = Executors.newFixedThreadPool(CALLERS);
        try (var context = Bare.start(settings)) {
            var films = context.getBean(Shop.Films.class);
            Callable<String> load = () -> {
                System.out.println("loading");
                return input.readLine();
            };
            for (String line = input.readLine(); line != null; line = input.readLine()) {
                String method = line;
                var started = new CountDownLatch(CALLERS);
                Callable<String> call = () -> {
                    started.countDown();
                    return method.equals("sync") ? films.sync(method, load) : films.plain(method, load);
                };
                var calls = Collections.nCopies(CALLERS, call).stream().map(threads::submit).toList();
                started.await();
                System.out.println("waiting");
                for (var each : calls) {
                    System.out.println("got " + each.get());
                }
            }
        } finally {
            threads.shutdownNow();
        }
    }
}
