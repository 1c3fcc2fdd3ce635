package snowshed.spring;

import java.time.Duration;
import java.util.LinkedHashSet;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.TimeUnit;

/** A fair semaphore that can be waited for without a thread. */
final class Turns {
    private final Duration timeout;
    private final Set<CompletableFuture<Void>> queue = new LinkedHashSet<>();
    private int free;

    Turns(int count, Duration timeout) {
        this.free = count;
        this.timeout = timeout;
    }

    synchronized CompletableFuture<Void> take() {
        if (free > 0) {
            free--;
            return CompletableFuture.completedFuture(null);
        }
        var turn = new CompletableFuture<Void>();
        queue.add(turn);
        return turn.orTimeout(timeout.toMillis(), TimeUnit.MILLISECONDS).exceptionally(timedOut -> {
            leave(turn);
            throw new SnowshedException("TIMEOUT earlier calls did not end in time", null);
        });
    }

    void giveBack() {
        CompletableFuture<Void> next = nextOrFree();
        while (next != null && !next.complete(null)) {
            next = nextOrFree();
        }
    }

    private synchronized CompletableFuture<Void> nextOrFree() {
        if (queue.isEmpty()) {
            free++;
            return null;
        }
        CompletableFuture<Void> next = queue.iterator().next();
        queue.remove(next);
        return next;
    }

    private synchronized void leave(CompletableFuture<Void> turn) {
        queue.remove(turn);
    }
}
