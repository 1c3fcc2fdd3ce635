package snowshed.spring;

import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.stream.Collectors;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;

/**
 * An eviction that doesn't reach the server is an error, and is sent again until it does. The old value may be in
 * Redis, where it outlives the server.
 */
final class Evictions {
    private static final Log LOG = LogFactory.getLog(Evictions.class);
    private static final int MAX_UNSENT = 100_000;
    private static final int BATCH = 1000;

    private final Server server;
    private final Set<Eviction> unsent = ConcurrentHashMap.newKeySet();

    /** Of one key by its full name, or of the whole cache if that is null. */
    record Eviction(SnowshedCache cache, String key) { }

    Evictions(Server server) {
        this.server = server;
    }

    /** Tries them all, and then throws the first failure. */
    void send(Collection<Eviction> evictions) {
        SnowshedException failure = null;
        for (List<Eviction> batch : batches(evictions)) {
            try {
                sendBatch(batch);
            } catch (SnowshedException error) {
                failure = failure == null ? error : failure;
            }
        }
        if (failure != null) {
            throw failure;
        }
    }

    void resend() {
        for (List<Eviction> batch : batches(unsent)) {
            // Taken out first, so that one which fails again meanwhile is kept.
            batch.forEach(unsent::remove);
            try {
                sendBatch(batch);
            } catch (SnowshedException error) {
                if (error.isOutOfReach()) {
                    return;
                }
                LOG.error("An eviction from the cache " + batch.get(0).cache().getName() + " was refused", error);
            }
        }
    }

    void close() {
        resend();
        if (!unsent.isEmpty()) {
            LOG.error(unsent.size() + " evictions never reached snowshed");
        }
    }

    private void sendBatch(List<Eviction> batch) {
        SnowshedCache cache = batch.get(0).cache();
        var ofAll = new Eviction(cache, null);
        try {
            if (batch.contains(ofAll)) {
                server.invalidate("SHED.PURGE", cache.tag());
            } else {
                server.invalidate("DEL", batch.stream().map(Eviction::key).toArray());
            }
        } catch (SnowshedException error) {
            if (error.isOutOfReach()) {
                unsent.addAll(unsent.size() < MAX_UNSENT ? batch : List.of(ofAll));
            }
            throw error;
        }
    }

    /** Each is of one cache, so that a cache which the server refuses doesn't take the others with it. */
    private static List<List<Eviction>> batches(Collection<Eviction> evictions) {
        var batches = new ArrayList<List<Eviction>>();
        for (List<Eviction> ofCache : evictions.stream().collect(Collectors.groupingBy(Eviction::cache)).values()) {
            for (int start = 0; start < ofCache.size(); start += BATCH) {
                batches.add(ofCache.subList(start, Math.min(start + BATCH, ofCache.size())));
            }
        }
        return batches;
    }
}
