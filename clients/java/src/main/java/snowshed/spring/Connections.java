package snowshed.spring;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.IOException;
import java.net.Socket;
import java.net.URI;
import java.net.URISyntaxException;
import java.net.URLDecoder;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Set;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.LinkedBlockingQueue;
import javax.net.ssl.SSLContext;
import javax.net.ssl.SSLParameters;
import redis.clients.jedis.ClientSetInfoConfig;
import redis.clients.jedis.Connection;
import redis.clients.jedis.DefaultJedisClientConfig;
import redis.clients.jedis.DefaultJedisSocketFactory;
import redis.clients.jedis.HostAndPort;
import redis.clients.jedis.JedisClientConfig;
import redis.clients.jedis.JedisSocketFactory;
import redis.clients.jedis.exceptions.JedisConnectionException;

/** Connections to the server. Nobody waits for one, so no load can be stuck behind the claims that wait for it. */
final class Connections implements AutoCloseable {
    /** How long the server has to accept a connection, or to answer a ping. */
    static final int PATIENCE_MILLIS = 5000;
    private static final int DEFAULT_PORT = 6380;
    private static final int MAX_IDLE = 128;

    private final JedisClientConfig config;
    private final JedisSocketFactory socketFactory;
    private final Set<Socket> sockets = ConcurrentHashMap.newKeySet();
    private final BlockingQueue<Connection> idle = new LinkedBlockingQueue<>(MAX_IDLE);
    private volatile boolean isClosed;

    // Jedis 8 deprecates these TLS settings, but the Jedis of Spring Boot 3 has no others that take an SSLContext.
    @SuppressWarnings("deprecation")
    Connections(String url, SSLContext tls) {
        URI uri = parse(url);
        var builder = DefaultJedisClientConfig.builder()
                .timeoutMillis(PATIENCE_MILLIS)
                .clientSetInfoConfig(ClientSetInfoConfig.DISABLED);
        if (uri.getRawUserInfo() != null) {
            String[] login = uri.getRawUserInfo().split(":", 2);
            builder.user(login.length == 1 || login[0].isEmpty() ? null : unescape(login[0]));
            builder.password(unescape(login[login.length - 1]));
        }
        if (uri.getScheme().equals("rediss")) {
            var checksName = new SSLParameters();
            checksName.setEndpointIdentificationAlgorithm("HTTPS");
            builder.ssl(true).sslParameters(checksName).sslSocketFactory(tls == null ? null : tls.getSocketFactory());
        } else if (tls != null) {
            throw new IllegalArgumentException("an SSL bundle needs a rediss:// URL for snowshed");
        }
        var address = new HostAndPort(uri.getHost(), uri.getPort() < 0 ? DEFAULT_PORT : uri.getPort());
        config = builder.build();
        socketFactory = new DefaultJedisSocketFactory(address, config);
    }

    private static URI parse(String url) {
        // The parser's own error would quote the token.
        var malformed = new IllegalArgumentException(
                "snowshed's URL must be like redis://:TOKEN@HOST:6380, or rediss:// for TLS, with the token escaped");
        try {
            URI uri = new URI(url.strip());
            if (uri.getHost() == null || !Arrays.asList("redis", "rediss").contains(uri.getScheme())) {
                throw malformed;
            }
            return uri;
        } catch (URISyntaxException error) {
            throw malformed;
        }
    }

    private static String unescape(String text) {
        return URLDecoder.decode(text.replace("+", "%2B"), UTF_8);
    }

    /** The one that has been idle for longest, or null. */
    Connection takeIdle() {
        return idle.poll();
    }

    Connection open() {
        sockets.removeIf(Socket::isClosed);
        return new Connection(() -> {
            Socket socket = socketFactory.createSocket();
            sockets.add(socket);
            return socket;
        }, config);
    }

    void release(Connection connection) {
        if (connection.isBroken() || !idle.offer(connection)) {
            discard(connection);
        }
        if (isClosed) {
            closeIdle();
        }
    }

    static void discard(Connection connection) {
        try {
            connection.close();
        } catch (JedisConnectionException expected) {
            // Jedis closes the socket even if it can't flush it.
        }
    }

    void closeIdle() {
        var connections = new ArrayList<Connection>();
        idle.drainTo(connections);
        connections.forEach(Connections::discard);
    }

    /** Also wakes the threads that are waiting on them. */
    void cutAll() {
        closeIdle();
        for (Socket socket : sockets) {
            try {
                socket.close();
            } catch (IOException expected) {
                // It is closed all the same.
            }
        }
    }

    @Override
    public void close() {
        isClosed = true;
        closeIdle();
    }
}
