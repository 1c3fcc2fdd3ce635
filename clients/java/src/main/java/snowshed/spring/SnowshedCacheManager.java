package snowshed.spring;

import java.util.Collection;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;
import java.util.function.Supplier;
import org.springframework.cache.Cache;
import org.springframework.cache.CacheManager;
import org.springframework.cache.interceptor.CacheErrorHandler;

/** The caches of a snowshed server, by their names in its config. {@code snowshed.cache.url} makes this bean. */
public final class SnowshedCacheManager implements CacheManager, AutoCloseable {
    private static final long PING_MILLIS = 1000;
    private static final long RETRY_MILLIS = 250;

    private final Server server;
    private final Reads reads;
    private final Evictions evictions;
    private final Supplier<CacheErrorHandler> errorHandler;
    private final Map<String, Cache> caches = new ConcurrentHashMap<>();
    private final ScheduledExecutorService timer = Executors.newScheduledThreadPool(2, Futures.daemons());

    SnowshedCacheManager(Server server, ClassLoader classLoader, Supplier<CacheErrorHandler> errorHandler) {
        this.server = server;
        this.evictions = new Evictions(server);
        this.reads = new Reads(server, classLoader);
        this.errorHandler = errorHandler;
        timer.scheduleWithFixedDelay(server::ping, PING_MILLIS, PING_MILLIS, TimeUnit.MILLISECONDS);
        timer.scheduleWithFixedDelay(evictions::resend, RETRY_MILLIS, RETRY_MILLIS, TimeUnit.MILLISECONDS);
    }

    @Override
    public Cache getCache(String name) {
        return caches.computeIfAbsent(name, unused -> new SnowshedCache(name, reads, evictions, errorHandler));
    }

    /** Those that have been used so far. */
    @Override
    public Collection<String> getCacheNames() {
        return Set.copyOf(caches.keySet());
    }

    @Override
    public void close() {
        timer.shutdown();
        evictions.close();
        server.close();
    }
}
