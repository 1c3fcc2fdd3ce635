package snowshed.spring;

import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionException;
import java.util.concurrent.Executor;
import java.util.concurrent.Executors;
import org.springframework.cache.interceptor.CacheOperationInvoker.ThrowableWrapper;
import org.springframework.scheduling.concurrent.CustomizableThreadFactory;
import org.springframework.util.ReflectionUtils;

/** Futures that fail with the very error that caused it. */
final class Futures {
    /** Never queues, so no task waits for one that needs its result. {@link Turns} bound those that block. */
    static final Executor THREADS = Executors.newCachedThreadPool(daemons());

    private Futures() {
    }

    static CustomizableThreadFactory daemons() {
        var threads = new CustomizableThreadFactory("snowshed-");
        threads.setDaemon(true);
        return threads;
    }

    static <T> T await(CompletableFuture<T> future) {
        try {
            return future.join();
        } catch (CompletionException error) {
            ReflectionUtils.rethrowRuntimeException(cause(error));
            throw error;
        }
    }

    /** A future with the same outcome, whose dependents the executor runs. */
    static <T> CompletableFuture<T> relay(CompletableFuture<T> source, Executor executor) {
        var target = new CompletableFuture<T>();
        source.whenComplete((value, error) -> executor.execute(() -> {
            if (error == null) {
                target.complete(value);
            } else {
                target.completeExceptionally(cause(error));
            }
        }));
        return target;
    }

    static Throwable cause(Throwable error) {
        boolean isWrapper = error instanceof CompletionException || error instanceof ThrowableWrapper;
        return isWrapper && error.getCause() != null ? cause(error.getCause()) : error;
    }
}
