package clients;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.lettuce.core.ClientOptions;
import io.lettuce.core.RedisClient;
import io.lettuce.core.protocol.ProtocolVersion;
import java.net.URI;
import java.util.Arrays;
import java.util.List;
import java.util.stream.IntStream;
import org.junit.jupiter.api.Timeout;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import org.junit.jupiter.params.provider.ValueSource;
import redis.clients.jedis.DefaultJedisClientConfig;
import redis.clients.jedis.Jedis;
import redis.clients.jedis.Response;

/** Lettuce and Jedis, against the shop that crates/snowshed-cli/tests/cli/clients.rs serves. */
@Timeout(120)
class ClientsTest {
    private static final String URL = System.getenv("SNOWSHED_RESP");
    private static final List<String> KEYS = IntStream.range(100, 600).mapToObj(id -> "product:" + id).toList();
    private static final List<String> ROWS = IntStream.range(100, 600).mapToObj(ClientsTest::row).toList();

    private static String row(int id) {
        return "{\"id\":" + id + ",\"name\":\"Größe " + id + "\"}";
    }

    private static void assertFails(String cause, Executable command) {
        String message = assertThrows(RuntimeException.class, command).getMessage();
        assertTrue(message.contains(cause), message);
    }

    @ParameterizedTest
    @EnumSource
    void lettuce(ProtocolVersion protocol) throws Exception {
        try (RedisClient client = RedisClient.create(URL + "?clientName=checkout")) {
            client.setOptions(ClientOptions.builder().protocolVersion(protocol).build());
            var connection = client.connect();
            var cache = connection.sync();
            assertTrue(cache.clientInfo().contains(protocol.name().replace("RESP", "resp=")));
            assertEquals(row(1), cache.get("product:1"));
            var values = cache.mget("product:2", "product:0").stream().map(it -> it.getValueOrElse(null));
            assertEquals(Arrays.asList(row(2), null), values.toList());
            assertEquals(1, cache.exists("product:1", "product:0"));
            assertFails("DEL", () -> cache.set("product:1", "{}"));
            assertFails("ORIGIN", () -> cache.get("product:13"));

            var pipelined = KEYS.stream().map(key -> connection.async().get(key).toCompletableFuture()).toList();
            assertEquals(ROWS, pipelined.stream().map(reply -> reply.join()).toList());
            cache.multi();
            cache.del("product:100");
            cache.get("product:100");
            assertEquals(List.of(1L, row(100)), cache.exec().stream().toList());
        }
    }

    @ParameterizedTest
    @ValueSource(ints = {2, 3})
    void jedis(int protocol) {
        var config = DefaultJedisClientConfig.builder().clientName("checkout").timeoutMillis(60_000);
        try (var cache = new Jedis(URI.create(URL + "?protocol=" + protocol), config.build())) {
            assertTrue(cache.clientInfo().contains("resp=" + protocol));
            assertEquals(row(1), cache.get("product:1"));
            assertNull(cache.get("product:0"));
            assertEquals(Arrays.asList(row(2), null), cache.mget("product:2", "product:0"));
            assertEquals(1, cache.exists("product:1", "product:0"));
            assertFails("DEL", () -> cache.set("product:1", "{}"));
            assertFails("ORIGIN", () -> cache.get("product:13"));

            var pipeline = cache.pipelined();
            var pipelined = KEYS.stream().map(pipeline::get).toList();
            pipeline.sync();
            assertEquals(ROWS, pipelined.stream().map(Response::get).toList());
            var transaction = cache.multi();
            transaction.del("product:100");
            transaction.get("product:100");
            assertEquals(List.of(1L, row(100)), transaction.exec());
            assertEquals(1L, cache.sendCommand(() -> "SHED.PURGE".getBytes(UTF_8), "actor:7"));
        }
    }
}
