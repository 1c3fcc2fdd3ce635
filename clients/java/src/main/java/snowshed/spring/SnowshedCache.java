package snowshed.spring;

import java.util.List;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import org.springframework.cache.Cache;
import org.springframework.cache.interceptor.CacheErrorHandler;
import snowshed.spring.Call.Entry;
import snowshed.spring.Evictions.Eviction;

/** One of the server's caches, as Spring uses it. */
final class SnowshedCache implements Cache {
    private final String name;
    private final Reads reads;
    private final Evictions evictions;
    private final Supplier<CacheErrorHandler> errorHandler;

    SnowshedCache(String name, Reads reads, Evictions evictions, Supplier<CacheErrorHandler> errorHandler) {
        this.name = name;
        this.reads = reads;
        this.evictions = evictions;
        this.errorHandler = errorHandler;
    }

    @Override
    public String getName() {
        return name;
    }

    @Override
    public Object getNativeCache() {
        return this;
    }

    /** Every value has this tag. A purge of it clears the cache, and needs no admin permission as a cutover would. */
    String tag() {
        return "spring/" + name;
    }

    @Override
    public ValueWrapper get(Object key) {
        Call call = Call.current();
        return call == null ? reads.peek(entry(key), Call.running()) : Futures.await(reads.getOrMiss(entry(key), call));
    }

    @Override
    @SuppressWarnings("unchecked")
    public <T> T get(Object key, Class<T> type) {
        ValueWrapper found = reads.peek(entry(key), Call.running());
        Object value = found == null ? null : found.get();
        if (value != null && type != null && !type.isInstance(value)) {
            throw new IllegalStateException("the value in the cache " + name + " is not a " + type.getName());
        }
        return (T) value;
    }

    @Override
    @SuppressWarnings("unchecked")
    public <T> T get(Object key, Callable<T> loader) {
        Entry entry = entry(key);
        return Call.join(false, call -> {
            ValueWrapper found = Futures.await(reads.getOrMiss(entry, call));
            if (found != null) {
                return (T) found.get();
            }
            T value;
            try {
                value = call.enter(true, unused -> loader.call());
            } catch (Exception error) {
                throw new ValueRetrievalException(key, loader, error);
            }
            reads.fill(entry, call, value);
            return value;
        });
    }

    @Override
    public CompletableFuture<?> retrieve(Object key) {
        Call call = Call.current();
        return call == null ? CompletableFuture.completedFuture(get(key)) : getOrMissLater(entry(key), call);
    }

    @Override
    @SuppressWarnings("unchecked")
    public <T> CompletableFuture<T> retrieve(Object key, Supplier<CompletableFuture<T>> loader) {
        Entry entry = entry(key);
        return Call.join(true, call -> getOrMissLater(entry, call).thenCompose(found -> {
            if (found != null) {
                return CompletableFuture.completedFuture((T) found.get());
            }
            return call.enter(true, unused -> loader.get()).thenApply(value -> {
                reads.fill(entry, call, value);
                return value;
            });
        }));
    }

    private CompletableFuture<Stored> getOrMissLater(Entry entry, Call call) {
        // Their transactions are bound to no thread, so there is no telling what may be stored.
        if (!call.mayReturnFuture()) {
            throw new UnsupportedOperationException("snowshed can't cache a Mono or a Flux: use a CompletableFuture");
        }
        return reads.getOrMissLater(entry, call);
    }

    /**
     * Any put but that of a miss evicts, since it can't be put in order with other writers. Of two that commit one
     * after the other, the first may put last.
     */
    @Override
    public void put(Object key, Object value) {
        Entry entry = entry(key);
        Call call = Call.current();
        if (call != null && call.hasMissed(entry)) {
            reads.fill(entry, call, value);
        } else {
            evictAfterCommit(new Eviction(this, entry.key()), call);
        }
    }

    /** The default would store nothing and yet say that it had, which is no good as a lock. */
    @Override
    public ValueWrapper putIfAbsent(Object key, Object value) {
        throw new UnsupportedOperationException("snowshed stores only what it has asked for: use get(key, loader)");
    }

    @Override
    public void evict(Object key) {
        evictAfterCommit(new Eviction(this, entry(key).key()), Call.current());
    }

    @Override
    public boolean evictIfPresent(Object key) {
        evictNowAndLater(new Eviction(this, entry(key).key()));
        return false;
    }

    @Override
    public void clear() {
        evictAfterCommit(new Eviction(this, null), Call.current());
    }

    @Override
    public boolean invalidate() {
        evictNowAndLater(new Eviction(this, null));
        return false;
    }

    /** Sends evictions that Spring's advice is no longer waiting for, and so does its handling of errors. */
    void sendDeferred(List<Eviction> due) {
        try {
            evictions.send(due);
        } catch (SnowshedException error) {
            errorHandler.get().handleCacheEvictError(error, this, due.stream().map(Eviction::key).toList());
        }
    }

    private void evictAfterCommit(Eviction eviction, Call call) {
        if (!defer(eviction, call)) {
            evictions.send(List.of(eviction));
        }
    }

    /** For {@code beforeInvocation}. A reader may load the old value again before the method's write is committed. */
    private void evictNowAndLater(Eviction eviction) {
        Call call = Call.current();
        if (call == null) {
            defer(eviction, null);
        } else {
            call.atEnd(() -> {
                if (!defer(eviction, call)) {
                    sendDeferred(List.of(eviction));
                }
            });
        }
        evictions.send(List.of(eviction));
    }

    /** Leaves it to this thread's transaction, if there is one, and to that of the caller who got a future. */
    private static boolean defer(Eviction eviction, Call call) {
        if (call != null && call.callersTransaction() != null) {
            call.callersTransaction().add(eviction);
        }
        Transactions.Pending pending = Transactions.pending();
        if (pending != null) {
            pending.add(eviction);
        }
        return pending != null;
    }

    private Entry entry(Object key) {
        return new Entry(this, name + ":" + Keys.text(key));
    }
}
