package snowshed.spring;

import static java.util.concurrent.CompletableFuture.completedFuture;
import static java.util.concurrent.CompletableFuture.failedFuture;

import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.TimeUnit;
import org.apache.commons.logging.Log;
import org.apache.commons.logging.LogFactory;
import snowshed.spring.Call.Entry;

/** Hits, misses and fills. A value is stored only under a claim that was made before its load began. */
final class Reads {
    private static final Log LOG = LogFactory.getLog(Reads.class);
    private static final int MAX_CLAIMS = 64;
    /** While the server is out of reach, nothing else bounds the load on the database. */
    private static final int MAX_DIRECT_LOADS = 16;
    /** A transaction holds a pooled connection, which the load that it waits for may need. */
    private static final long MAX_WAIT_IN_TRANSACTION_MILLIS = 1000;

    private final Server server;
    private final ClassLoader classLoader;
    private final Claims claims;
    private final Turns directLoads;
    private final Set<SnowshedCache> warnedOfTransaction = ConcurrentHashMap.newKeySet();

    /** It is filled on the transaction's thread, as soon as the method returns. */
    private record RightInTransaction(Right right) implements Right {
        @Override
        public void fill(byte[] bytes, Collection<String> tags) {
            if (Transactions.mayFillInside()) {
                right.fill(bytes, tags);
            } else {
                right.handOn();
            }
        }

        @Override
        public void handOn() {
            right.handOn();
        }
    }

    Reads(Server server, ClassLoader classLoader) {
        this.server = server;
        this.classLoader = classLoader;
        this.claims = new Claims(server, MAX_CLAIMS);
        this.directLoads = new Turns(MAX_DIRECT_LOADS, server.timeout());
    }

    /** Reads with no claim, so it waits for no load. What it reads counts for the loads of the reader, if any. */
    Stored peek(Entry entry, Call reader) {
        List<String> ownTags = List.of(entry.key(), entry.cache().tag());
        Call.noteReads(reader, ownTags);
        Transactions.Pending pending = Transactions.pending();
        if (pending != null && pending.ends(ownTags)) {
            return null;
        }
        try {
            byte[] bytes = server.get(entry.key());
            Stored found = bytes == null ? null : decode(bytes, reader);
            return found != null && pending != null && pending.ends(found.tags()) ? null : found;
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
        if (call.isLoading(entry)) {
            return completedFuture(null);
        }
        if (Transactions.mayClaim()) {
            return claim(entry, call, false, false)
                    .exceptionallyCompose(error -> loadDirectly(entry, call, Futures.cause(error)));
        }
        // The method of a future would run on another thread, and so outside its caller's transaction.
        if (!call.mayReturnFuture() && Transactions.mayClaimInside()) {
            return claim(entry, call, true, false).exceptionally(error -> null);
        }
        if (warnedOfTransaction.add(entry.cache())) {
            LOG.warn("A value of the cache " + entry.cache().getName() + " is not stored, because its caller's "
                    + "transaction or open EntityManager may hold old or uncommitted data. This is logged once");
        }
        return completedFuture(null);
    }

    private CompletableFuture<Stored> claim(Entry entry, Call call, boolean isInTransaction, boolean isLastTry) {
        Call loader = call.loader();
        var answered = (loader == null ? claims : loader.innerClaims(server)).claim(entry.key());
        if (isInTransaction) {
            answered.orTimeout(MAX_WAIT_IN_TRANSACTION_MILLIS, TimeUnit.MILLISECONDS);
        }
        return answered.thenCompose(answer -> {
            if (answer instanceof Right right) {
                call.addMiss(entry, isInTransaction ? new RightInTransaction(right) : right);
                return completedFuture(null);
            }
            byte[] bytes = ((Claims.Found) answer).bytes();
            Stored found = bytes == null ? Stored.ABSENCE : decode(bytes, call.outer());
            if (found != null) {
                call.dropMiss(entry);
            } else if (!isLastTry) {
                server.invalidate("DEL", entry.key());
                return claim(entry, call, isInTransaction, true);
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
