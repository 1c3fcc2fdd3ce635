package snowshed.spring;

import static java.util.concurrent.CompletableFuture.completedFuture;
import static java.util.concurrent.CompletableFuture.failedFuture;

import java.util.ArrayList;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import snowshed.spring.Call.Entry;
import snowshed.spring.Evictions.Eviction;

/** Hits, misses and fills. A value is stored only under a claim that was made before its load began. */
final class Reads {
    private static final Log LOG = LogFactory.getLog(Reads.class);
    private static final int MAX_CLAIMS = 64;
    /** While the server is out of reach, nothing else bounds the load on the database. */
    private static final int MAX_DIRECT_LOADS = 16;

    private final Server server;
    private final ClassLoader classLoader;
    private final Claims claims;
    private final Turns directLoads;
    private final Set<SnowshedCache> warnedOfTransaction = ConcurrentHashMap.newKeySet();

    Reads(Server server, ClassLoader classLoader) {
        this.server = server;
        this.classLoader = classLoader;
        this.claims = new Claims(server, MAX_CLAIMS);
        this.directLoads = new Turns(MAX_DIRECT_LOADS, server.timeout());
    }

    /** Reads with no claim, so it waits for no load. What it reads counts for the loads of the reader, if any. */
    Stored peek(Entry entry, Call reader) {
        Call.noteReads(reader, List.of(entry.key(), entry.cache().tag()));
        Transactions.Pending pending = Transactions.pending();
        if (pending != null && (pending.contains(new Eviction(entry.cache(), entry.key()))
                || pending.contains(new Eviction(entry.cache(), null)))) {
            return null;
        }
        try {
            byte[] bytes = server.get(entry.key());
            return bytes == null ? null : decode(bytes, reader);
        } catch (SnowshedException error) {
            if (error.isOutOfReach()) {
                return null;
            }
            throw error;
        }
    }

    /** The value, or else null once it is the call's turn to run its method. */
    CompletableFuture<Stored> getOrMiss(Entry entry, Call call) {
        // Spring puts the result of a miss, also if its error handler has made one of an error.
        call.addMiss(entry, null);
        Stored found = peek(entry, call.outer());
        if (found != null) {
            call.dropMiss(entry);
            return completedFuture(found);
        }
        if (!Transactions.mayClaim()) {
            if (warnedOfTransaction.add(entry.cache())) {
                LOG.warn("A value of the cache " + entry.cache().getName() + " is not stored, because its method was "
                        + "called inside a transaction, or with an open EntityManager in use. This is logged once");
            }
            return completedFuture(null);
        }
        if (call.isLoading(entry)) {
            return completedFuture(null);
        }
        return claim(entry, call, false).exceptionallyCompose(error -> loadDirectly(entry, call, Futures.cause(error)));
    }

    private CompletableFuture<Stored> claim(Entry entry, Call call, boolean isLastTry) {
        Call loader = call.loader();
        return (loader == null ? claims : loader.innerClaims(server)).claim(entry.key()).thenCompose(answer -> {
            if (answer instanceof Right right) {
                call.addMiss(entry, right);
                return completedFuture(null);
            }
            byte[] bytes = ((Claims.Found) answer).bytes();
            Stored found = bytes == null ? Stored.ABSENCE : decode(bytes, call.outer());
            if (found != null) {
                call.dropMiss(entry);
            } else if (!isLastTry) {
                server.invalidate("DEL", entry.key());
                return claim(entry, call, true);
            }
            return completedFuture(found);
        });
    }

    /** Lets the method run with no claim, so that nothing is stored, if that is the answer to this error. */
    private CompletableFuture<Stored> loadDirectly(Entry entry, Call call, Throwable error) {
        if (error instanceof SnowshedException refusal) {
            // The outer loads may hold every permit or turn. This one then runs on its outer load's.
            if (call.loader() != null && (refusal.isOutOfReach() || refusal.getCode().equals("OVERLOADED"))) {
                return completedFuture(null);
            }
            if (refusal.isOutOfReach()) {
                return directLoads.take().thenApply(turn -> {
                    call.addMiss(entry, directLoads::giveBack);
                    return null;
                });
            }
        }
        return failedFuture(error);
    }

    /** As {@link #getOrMiss}, for a call that doesn't wait: it goes on in another thread. */
    CompletableFuture<Stored> getOrMissLater(Entry entry, Call call) {
        CompletableFuture<Stored> found = getOrMiss(entry, call);
        call.limitHold(found, server.timeout());
        return found.isDone() ? Futures.relay(found, Runnable::run)
                : call.resumeAfter(Futures.relay(found, Futures.THREADS));
    }

    void fill(Entry entry, Call call, Object value) {
        Set<String> inherited = call.reads();
        inherited.remove(entry.key());
        var stored = new Stored(value, List.copyOf(inherited));
        // If this throws, the call still has the right, and hands it on.
        byte[] bytes = call.rightTo(entry) == null ? null : stored.encode(entry.cache().getName());
        Right right = call.takeMiss(entry);
        if (right == null) {
            return;
        }
        var tags = new ArrayList<>(inherited);
        tags.add(entry.cache().tag());
        try {
            right.fill(bytes, tags);
        } catch (SnowshedException error) {
            // Stored or not, the value is good for this caller.
            LOG.warn("A value of the cache " + entry.cache().getName() + " is not stored: " + error.getMessage());
        }
    }

    private Stored decode(byte[] bytes, Call reader) {
        Stored found = Stored.decode(bytes, classLoader);
        if (found != null) {
            Call.noteReads(reader, found.tags());
        }
        return found;
    }
}
