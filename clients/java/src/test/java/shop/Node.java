package shop;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.net.URLEncoder;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Objects;
import java.util.regex.Pattern;

/** A server of the tests' own, from the binary that SNOWSHED_BIN names. */
record Node(Process process, int port) implements AutoCloseable {
    static final String TOKEN = "cor/ni:ce@%";
    static final String LOGIN = ":" + URLEncoder.encode(TOKEN, UTF_8) + "@";
    private static final String CONFIG = """
            [origin.app]
            url = "client://"
            timeout = "5m"
            queue_wait = "1m"
            [cache.film]
            origin = "app"
            [cache.page]
            origin = "app"
            [origin.narrow]
            url = "client://"
            max_concurrency = 1
            queue_wait = "300ms"
            [cache.narrow]
            origin = "narrow"
            [caller.app]
            token = "${TOKEN}"
            can = ["read", "fill", "invalidate"]
            """;

    static Node serve(Path folder, int port, String more) throws IOException {
        Path config = Files.writeString(folder.resolve("snowshed.toml"), CONFIG + more);
        var command = new ProcessBuilder(Objects.requireNonNull(System.getenv("SNOWSHED_BIN"), "set SNOWSHED_BIN"),
                "serve", "--config", config.toString(), "--resp-port", "" + port, "--http-port", "0");
        command.environment().put("TOKEN", TOKEN);
        Process process = command.start();
        Runtime.getRuntime().addShutdownHook(new Thread(process::destroyForcibly));
        String log = String.join("\n", process.errorReader().lines().takeWhile(it -> !it.contains("ready")).toList());
        var address = Pattern.compile("resp\\S*127\\.0\\.0\\.1:(\\d+)").matcher(log);
        if (!address.find()) {
            throw new IOException(log);
        }
        return new Node(process, Integer.parseInt(address.group(1)));
    }

    String url() {
        return "redis://" + LOGIN + "127.0.0.1:" + port;
    }

    void signal(String name) throws Exception {
        new ProcessBuilder("sh", "-c", "kill -" + name + " " + process.pid()).start().waitFor();
    }

    @Override
    public void close() {
        process.destroyForcibly().onExit().join();
    }
}
