package snowshed.spring;

import java.util.HashMap;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.atomic.AtomicBoolean;

/**
 * Claims, each of which waits at the server on a connection and a thread. The callers of one key share a claim, but
 * only one that is sent after they arrived: an earlier one could predate an eviction.
 */
final class Claims {
    private final Server server;
    private final Turns turns;
    /** The latest claim of each key, until it is answered. */
    private final Map<String, Claim> latest = new HashMap<>();

    /** What a claim gives. */
    sealed interface Answer permits Found, Right { }

    /** A value's bytes, or null for an absence. */
    record Found(byte[] bytes) implements Answer { }

    private static final class Claim {
        private final AtomicBoolean hasLoader = new AtomicBoolean();
        private CompletableFuture<Answer> answer;
        private boolean isSent;
    }

    Claims(Server server, int limit) {
        this.server = server;
        this.turns = new Turns(limit, server.timeout());
    }

    /** A caller gives up by completing the result. */
    CompletableFuture<Answer> claim(String key) {
        var result = new CompletableFuture<Answer>();
        claim(key, result);
        return result;
    }

    private void claim(String key, CompletableFuture<Answer> result) {
        Claim claim = unsent(key);
        claim.answer.whenComplete((answer, error) -> {
            if (error != null) {
                result.completeExceptionally(error);
            } else if (answer instanceof Right && claim.hasLoader.getAndSet(true)) {
                // One caller loads. The rest claim again, so that the server decides how long they wait.
                if (!result.isDone()) {
                    claim(key, result);
                }
            } else if (!result.complete(answer) && answer instanceof Right right) {
                right.handOn();
            }
        });
    }

    private synchronized Claim unsent(String key) {
        Claim previous = latest.get(key);
        if (previous != null && !previous.isSent) {
            return previous;
        }
        var claim = new Claim();
        latest.put(key, claim);
        CompletableFuture<?> before = previous == null ? CompletableFuture.completedFuture(null) : previous.answer;
        claim.answer = before.handle((answer, error) -> null)
                .thenCompose(ended -> turns.take())
                .thenApplyAsync(turn -> send(key, claim), Futures.THREADS)
                .whenComplete((answer, error) -> forget(key, claim));
        return claim;
    }

    private Answer send(String key, Claim claim) {
        synchronized (this) {
            claim.isSent = true;
        }
        try {
            return server.claim(key);
        } finally {
            turns.giveBack();
        }
    }

    private synchronized void forget(String key, Claim claim) {
        latest.remove(key, claim);
    }
}
