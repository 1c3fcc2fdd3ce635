package snowshed.spring;

import java.util.LinkedHashSet;
import java.util.List;
import java.util.Set;
import java.util.stream.Collectors;
import org.hibernate.engine.spi.SessionImplementor;
import org.springframework.orm.jpa.EntityManagerHolder;
import org.springframework.transaction.support.TransactionSynchronization;
import org.springframework.transaction.support.TransactionSynchronizationManager;
import org.springframework.util.ClassUtils;
import snowshed.spring.Evictions.Eviction;

/** What this thread's transaction means for loads and evictions. */
final class Transactions {
    private static final boolean HAS_JPA = isPresent("org.springframework.orm.jpa.EntityManagerHolder")
            && isPresent("jakarta.persistence.EntityManager");
    private static final boolean HAS_HIBERNATE = isPresent("org.hibernate.Session");

    private Transactions() {
    }

    /**
     * Whether a load that starts now reads only what is committed, and all of that; and whether this thread can wait
     * for another's load. A transaction may see its own writes or an older snapshot, and an open EntityManager gives
     * back the entities that it read before. Either may hold the pooled connection that the other's load needs.
     */
    static boolean mayClaim() {
        return !TransactionSynchronizationManager.isActualTransactionActive()
                && !TransactionSynchronizationManager.isSynchronizationActive()
                && !(HAS_JPA && Jpa.isInUse());
    }

    /** The evictions that wait for this thread's transaction, or null if it has none. */
    static Pending pending() {
        if (!TransactionSynchronizationManager.isActualTransactionActive()
                || !TransactionSynchronizationManager.isSynchronizationActive()) {
            return null;
        }
        for (TransactionSynchronization each : TransactionSynchronizationManager.getSynchronizations()) {
            if (each instanceof Pending pending) {
                return pending;
            }
        }
        var pending = new Pending();
        TransactionSynchronizationManager.registerSynchronization(pending);
        return pending;
    }

    private static boolean isPresent(String name) {
        return ClassUtils.isPresent(name, Transactions.class.getClassLoader());
    }

    /** The evictions of one transaction. A future that was made in it may add more from another thread. */
    static final class Pending implements TransactionSynchronization {
        private final Set<Eviction> evictions = new LinkedHashSet<>();
        private boolean hasEnded;
        private RuntimeException failure;

        synchronized void add(Eviction eviction) {
            if (!hasEnded) {
                evictions.add(eviction);
            }
        }

        synchronized boolean contains(Eviction eviction) {
            return evictions.contains(eviction);
        }

        /** First, so that whatever else follows the commit reads new values. */
        @Override
        public int getOrder() {
            return HIGHEST_PRECEDENCE;
        }

        /** A failure is thrown last, since Spring skips the callbacks that come after one that throws. */
        @Override
        public void beforeCompletion() {
            TransactionSynchronizationManager.registerSynchronization(new TransactionSynchronization() {
                @Override
                public void afterCommit() {
                    send(false);
                    throwFailure();
                }
            });
        }

        @Override
        public void afterCommit() {
            send(false);
        }

        /** Also after a rollback: the method may have committed in a transaction of its own. Spring logs a failure. */
        @Override
        public void afterCompletion(int status) {
            send(true);
            throwFailure();
        }

        private void send(boolean isLast) {
            List<Eviction> due;
            synchronized (this) {
                due = List.copyOf(evictions);
                evictions.clear();
                hasEnded = isLast;
            }
            due.stream().collect(Collectors.groupingBy(Eviction::cache)).forEach((cache, ofCache) -> {
                try {
                    cache.sendDeferred(ofCache);
                } catch (RuntimeException error) {
                    failure = error;
                }
            });
        }

        private void throwFailure() {
            RuntimeException error = failure;
            failure = null;
            if (error != null) {
                throw error;
            }
        }
    }

    /** A class of its own, so that it is only loaded where there is JPA. */
    private static final class Jpa {
        static boolean isInUse() {
            return TransactionSynchronizationManager.getResourceMap().values().stream().anyMatch(resource ->
                    resource instanceof EntityManagerHolder holder && !isKnownToBeUnused(holder));
        }

        private static boolean isKnownToBeUnused(EntityManagerHolder holder) {
            return HAS_HIBERNATE && holder.getEntityManager().getDelegate() instanceof SessionImplementor session
                    && session.getStatistics().getEntityCount() == 0
                    && !session.getJdbcCoordinator().getLogicalConnection().isPhysicallyConnected();
        }
    }
}
