package shop;

import static org.junit.jupiter.api.Assertions.assertEquals;

import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.io.TempDir;

@Timeout(240)
class ProcessesTest {
    private record Line(Process from, String text) { }

    private final BlockingQueue<Line> lines = new LinkedBlockingQueue<>();

    @Test
    void twoHundredCallersInFourProcessesRunTheMethodOnce(@TempDir Path folder) throws Exception {
        var workers = new ArrayList<Process>();
        try (var node = Node.serve(folder, 0, "")) {
            while (workers.size() < 4) {
                workers.add(startWorker(node));
            }
            for (String method : List.of("plain", "sync")) {
                for (Process worker : workers) {
                    tell(worker, method);
                }
                List<Line> seen = new ArrayList<>();
                while (count(seen, "waiting") < 4 || count(seen, "loading") == 0) {
                    seen.add(lines.take());
                }
                tell(seen.stream().filter(it -> it.text().equals("loading")).findFirst().orElseThrow().from(), "Alien");
                while (count(seen, "got Alien") < 200 && count(seen, "loading") == 1) {
                    seen.add(lines.take());
                }
                assertEquals(1, count(seen, "loading"), method);
            }
        } finally {
            workers.forEach(Process::destroyForcibly);
        }
    }

    private Process startWorker(Node node) throws IOException {
        Process worker = new ProcessBuilder(Path.of(System.getProperty("java.home"), "bin", "java").toString(),
                "-XX:TieredStopAtLevel=1", "-cp", System.getProperty("java.class.path"), Worker.class.getName(),
                "--snowshed.cache.url=" + node.url(), "--snowshed.cache.timeout=4m")
                .redirectError(ProcessBuilder.Redirect.INHERIT).start();
        new Thread(() -> worker.inputReader().lines().forEach(text -> lines.add(new Line(worker, text)))).start();
        return worker;
    }

    private static void tell(Process worker, String line) throws IOException {
        worker.outputWriter().append(line).append('\n').flush();
    }

    private static int count(List<Line> seen, String text) {
        return Collections.frequency(seen.stream().map(Line::text).toList(), text);
    }
}
