package snowshed.spring;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.net.SocketTimeoutException;
import java.time.Duration;
import java.util.Arrays;
import java.util.Collection;
import java.util.List;
import java.util.concurrent.atomic.AtomicBoolean;
import java.util.stream.Stream;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import redis.clients.jedis.Connection;
import redis.clients.jedis.exceptions.JedisConnectionException;
import redis.clients.jedis.exceptions.JedisException;

/** The server's commands, each on a connection of its own. While the server is silent, they fail at once. */
final class Server implements AutoCloseable {
    private static final Log LOG = LogFactory.getLog(Server.class);
    private static final String CLAIM = "SHED.CLAIM";
    private static final String PING = "PING";
    private static final int MAX_AT_ONCE = 64;

    private final Connections connections;
    private final Duration timeout;
    private final Turns reads;
    private final Turns invalidations;
    private final AtomicBoolean hasWarned = new AtomicBoolean();
    private volatile boolean isSilent;

    /** The fleet-wide right to load one key. It lasts as long as its connection. */
    private final class Token implements Right {
        private final Connection connection;
        private final byte[] token;

        private Token(Connection connection, byte[] token) {
            this.connection = connection;
            this.token = token;
        }

        @Override
        public void fill(byte[] bytes, Collection<String> tags) {
            Stream<?> start = bytes == null ? Stream.of(token, "TAGS") : Stream.of(token, bytes, "TAGS");
            String command = bytes == null ? "SHED.ABSENT" : "SHED.FILL";
            try {
                execute(connection, command, Stream.concat(start, tags.stream()).toArray());
            } catch (JedisException error) {
                handOn();
                throw translate(command, error, true);
            }
            connections.release(connection);
        }

        /** SHED.FAIL would give those who wait an error in place of the method's own. */
        @Override
        public void handOn() {
            Connections.discard(connection);
        }
    }

    private record Reply(Connection connection, Object value) { }

    Server(Connections connections, Duration timeout) {
        if (timeout.toMillis() < 1 || timeout.toMillis() > Integer.MAX_VALUE) {
            throw new IllegalArgumentException("snowshed's timeout must be from 1 ms to 24 days");
        }
        this.connections = connections;
        this.timeout = timeout;
        this.reads = new Turns(MAX_AT_ONCE, timeout);
        this.invalidations = new Turns(MAX_AT_ONCE, timeout);
    }

    Duration timeout() {
        return timeout;
    }

    /** Never waits for a load. Null for a miss, and for an absence. */
    byte[] get(String key) {
        return (byte[]) send(reads, "GET", key);
    }

    void invalidate(String command, Object... targets) {
        try {
            send(invalidations, command, targets);
        } catch (SnowshedException error) {
            // Without a turn it was never sent.
            throw error.getCause() == null && !error.isOutOfReach() ? outOfReach("it is too slow", error) : error;
        }
    }

    /** Waits while another caller loads the key. */
    Claims.Answer claim(String key) {
        Reply reply = sendAndKeep(CLAIM, key);
        List<?> parts = (List<?>) reply.value();
        String kind = new String((byte[]) parts.get(0), UTF_8);
        if (kind.equals("load")) {
            return new Token(reply.connection(), (byte[]) parts.get(1));
        }
        connections.release(reply.connection());
        return new Claims.Found(kind.equals("hit") ? (byte[]) parts.get(1) : null);
    }

    /** Tells a server that has gone silent from one that is waiting for a load, and frees those who wait for it. */
    void ping() {
        try {
            connections.release(sendAndKeep(PING).connection());
            isSilent = false;
            hasWarned.set(false);
        } catch (SnowshedException error) {
            isSilent = isTimeout(error);
            if (isSilent) {
                connections.cutAll();
            }
        }
    }

    private Object send(Turns turns, String command, Object... arguments) {
        Futures.await(turns.take());
        try {
            Reply reply = sendAndKeep(command, arguments);
            connections.release(reply.connection());
            return reply.value();
        } finally {
            turns.giveBack();
        }
    }

    private Reply sendAndKeep(String command, Object... arguments) {
        Connection connection = connections.takeIdle();
        // One may have been dropped, idle or not. Reads, claims and invalidations are all safe to send again.
        for (boolean isRetry = false; true; isRetry = true, connection = null) {
            try {
                if (isSilent && !command.equals(PING)) {
                    throw new JedisConnectionException("it does not answer");
                }
                connection = connection == null ? connections.open() : connection;
                return new Reply(connection, execute(connection, command, arguments));
            } catch (JedisException error) {
                if (connection != null) {
                    connections.release(connection);
                }
                if (isRetry || !(error instanceof JedisConnectionException) || isTimeout(error)) {
                    throw translate(command, error, connection != null);
                }
            }
        }
    }

    private Object execute(Connection connection, String command, Object... arguments) {
        byte[][] encoded = Arrays.stream(arguments)
                .map(argument -> argument instanceof byte[] bytes ? bytes : ((String) argument).getBytes(UTF_8))
                .toArray(byte[][]::new);
        connection.setSoTimeout(command.equals(PING) ? Connections.PATIENCE_MILLIS : (int) timeout.toMillis());
        connection.sendCommand(() -> command.getBytes(UTF_8), encoded);
        return connection.getOne();
    }

    private SnowshedException translate(String command, JedisException error, boolean wasSent) {
        // Only a claim has a reason to take long.
        if (wasSent && command.equals(CLAIM) && isTimeout(error)) {
            return new SnowshedException("TIMEOUT snowshed did not answer in time", error);
        }
        String message = String.valueOf(error.getMessage());
        if (error instanceof JedisConnectionException || message.startsWith("ERR max number of clients")) {
            return outOfReach(message, error);
        }
        return new SnowshedException(message, error);
    }

    private SnowshedException outOfReach(String reason, Throwable cause) {
        var error = new SnowshedException("CONNECTION to snowshed failed: " + reason, cause);
        if (!hasWarned.getAndSet(true)) {
            LOG.warn("Nothing is cached until snowshed is back. " + error.getMessage());
        }
        return error;
    }

    /** Jedis gives the failure to connect to each of a host's addresses as a suppressed one. */
    private static boolean isTimeout(Throwable error) {
        return error != null && (error instanceof SocketTimeoutException || isTimeout(error.getCause())
                || Arrays.stream(error.getSuppressed()).anyMatch(Server::isTimeout));
    }

    @Override
    public void close() {
        connections.close();
    }
}
