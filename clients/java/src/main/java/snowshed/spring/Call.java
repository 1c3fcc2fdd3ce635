package snowshed.spring;

import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;
import java.util.stream.Stream;

/**
 * One call of a method with caching annotations. Spring tells a cache nothing when such a method throws, or when
 * {@code unless} turns its result down, so the call owns its claims and hands on those that are left at its end.
 * A call that returns a future lasts until that completes, and may move between threads.
 */
final class Call {
    private static final int MAX_INNER_CLAIMS = 16;
    /** The server refuses a value with more, so there is no use in keeping more. */
    private static final int MAX_TAGS = 10_000;
    private static final ThreadLocal<Frame> CURRENT = new ThreadLocal<>();

    private final Call outer = running();
    private final boolean mayReturnFuture;
    /** The keys that it missed, each with the right to load it, or null if it has none. */
    private final Map<Entry, Right> misses = new HashMap<>();
    /** The keys that its method has read, and their tags. */
    private final Set<String> reads = new HashSet<>();
    private final List<Runnable> atEnd = new ArrayList<>();
    private final CompletableFuture<Void> ended = new CompletableFuture<>();
    private Transactions.Pending callersTransaction;
    private Claims innerClaims;

    /** One key of one cache. */
    record Entry(SnowshedCache cache, String key) { }

    /** Code that runs as part of a call. */
    interface Body<T, E extends Throwable> {
        T run(Call call) throws E;
    }

    private record Frame(Call call, boolean isInMethod) { }

    private Call(boolean mayReturnFuture) {
        this.mayReturnFuture = mayReturnFuture;
    }

    /** Runs the body as a new call. */
    @SuppressWarnings("unchecked")
    static <T, E extends Throwable> T run(boolean mayReturnFuture, Body<T, E> body) throws E {
        var call = new Call(mayReturnFuture);
        T result;
        try {
            result = call.enter(false, body);
        } catch (Throwable error) {
            try {
                call.end();
            } catch (RuntimeException suppressed) {
                error.addSuppressed(suppressed);
            }
            throw error;
        }
        if (mayReturnFuture && result instanceof CompletableFuture<?> future) {
            return (T) Futures.relay(future.whenComplete((value, error) -> call.end()), Runnable::run);
        }
        call.end();
        return result;
    }

    /** Runs the body as part of the call that Spring is using a cache for, or else as a new one. */
    static <T> T join(boolean mayReturnFuture, Body<T, RuntimeException> body) {
        Call call = current();
        return call == null ? run(mayReturnFuture, body) : body.run(call);
    }

    /** The call that Spring is using a cache for, or null if the application's own code is using it. */
    static Call current() {
        Frame frame = CURRENT.get();
        return frame == null || frame.isInMethod() ? null : running();
    }

    /** The innermost call on this thread, or null. */
    static Call running() {
        Frame frame = CURRENT.get();
        return frame == null || frame.call().ended.isDone() ? null : frame.call();
    }

    /** Makes sure that nothing is stored by the loads that this thread is running. */
    static void spoilLoads() {
        outwardsFrom(running()).forEach(Call::spoil);
    }

    /** The values that this call and those around it load will end with any of these tags. */
    static void noteReads(Call reader, Collection<String> tags) {
        outwardsFrom(reader).forEach(call -> call.addReads(tags));
    }

    private static Stream<Call> outwardsFrom(Call first) {
        return Stream.iterate(first, Objects::nonNull, call -> call.outer);
    }

    <T, E extends Throwable> T enter(boolean isInMethod, Body<T, E> body) throws E {
        Frame before = CURRENT.get();
        CURRENT.set(new Frame(this, isInMethod));
        try {
            return body.run(this);
        } finally {
            CURRENT.set(before);
        }
    }

    /** A future with the same outcome, whose dependents run as part of this call. */
    <T> CompletableFuture<T> resumeAfter(CompletableFuture<T> future) {
        return Futures.relay(future, completion -> enter(false, call -> {
            completion.run();
            return null;
        }));
    }

    /** Hands its rights on that long after it got them. A future that never completes would keep them for ever. */
    void limitHold(CompletableFuture<?> claimed, Duration timeout) {
        claimed.thenCompose(unused -> ended.copy().orTimeout(timeout.toMillis(), TimeUnit.MILLISECONDS))
                .whenComplete((unused, error) -> handOn());
    }

    Call outer() {
        return outer;
    }

    boolean mayReturnFuture() {
        return mayReturnFuture;
    }

    /** Whether a claim of this key would wait for this very call. */
    boolean isLoading(Entry entry) {
        return outwardsFrom(this).anyMatch(call -> call.rightTo(entry) != null);
    }

    /** The innermost call that has a right to load, starting with this one; or null. */
    Call loader() {
        return outwardsFrom(this).filter(Call::hasRight).findFirst().orElse(null);
    }

    /** Its own, so that its load never queues behind callers who may be waiting for it. */
    synchronized Claims innerClaims(Server server) {
        if (innerClaims == null) {
            innerClaims = new Claims(server, MAX_INNER_CLAIMS);
        }
        return innerClaims;
    }

    synchronized void addMiss(Entry entry, Right right) {
        misses.putIfAbsent(entry, right);
    }

    synchronized void dropMiss(Entry entry) {
        misses.remove(entry, null);
    }

    synchronized boolean hasMissed(Entry entry) {
        return misses.containsKey(entry);
    }

    synchronized Right takeMiss(Entry entry) {
        return misses.remove(entry);
    }

    synchronized Set<String> reads() {
        return new HashSet<>(reads);
    }

    synchronized void atEnd(Runnable action) {
        atEnd.add(action);
    }

    /** The transaction that was open where the method returned a future, or null. */
    synchronized Transactions.Pending callersTransaction() {
        return callersTransaction;
    }

    synchronized void setCallersTransaction(Transactions.Pending transaction) {
        callersTransaction = transaction;
    }

    synchronized Right rightTo(Entry entry) {
        return misses.get(entry);
    }

    private synchronized boolean hasRight() {
        return misses.values().stream().anyMatch(Objects::nonNull);
    }

    private synchronized void addReads(Collection<String> tags) {
        if (reads.size() <= MAX_TAGS && hasRight()) {
            reads.addAll(tags);
        }
    }

    /** It keeps its rights until it ends, since its method is still at work on the database. */
    private synchronized void spoil() {
        misses.replaceAll((entry, right) -> right == null ? null : right::handOn);
    }

    private void handOn() {
        List<Right> rights;
        synchronized (this) {
            rights = misses.values().stream().filter(Objects::nonNull).toList();
            misses.replaceAll((entry, right) -> null);
        }
        rights.forEach(Right::handOn);
    }

    private void end() {
        handOn();
        ended.complete(null);
        atEnd.forEach(Runnable::run);
    }
}
