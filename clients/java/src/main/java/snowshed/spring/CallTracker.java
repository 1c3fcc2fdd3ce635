package snowshed.spring;

import java.lang.reflect.AccessibleObject;
import java.lang.reflect.Method;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.Future;
import org.aopalliance.intercept.MethodInterceptor;
import org.aopalliance.intercept.MethodInvocation;
import org.springframework.aop.interceptor.ExposeInvocationInterceptor;
import org.springframework.beans.factory.config.BeanPostProcessor;
import org.springframework.cache.interceptor.BeanFactoryCacheOperationSourceAdvisor;
import org.springframework.core.PriorityOrdered;
import org.springframework.transaction.ConfigurableTransactionManager;
import org.springframework.transaction.TransactionExecution;
import org.springframework.transaction.TransactionExecutionListener;

/** Puts a {@link Call} around each run of Spring's caching advice, and tells it of rollbacks. */
final class CallTracker implements BeanPostProcessor, PriorityOrdered {
    private static final Set<Class<?>> FUTURES = Set.of(CompletableFuture.class, CompletionStage.class, Future.class);

    @Override
    public Object postProcessAfterInitialization(Object bean, String name) {
        if (bean instanceof BeanFactoryCacheOperationSourceAdvisor advisor) {
            var caching = (MethodInterceptor) advisor.getAdvice();
            advisor.setAdvice((MethodInterceptor) invocation -> {
                boolean mayReturnFuture = FUTURES.contains(invocation.getMethod().getReturnType());
                return Call.run(mayReturnFuture, call -> caching.invoke(new Tracked(invocation, call)));
            });
            // By default it ties with @Transactional. A load can only be stored if it is claimed before the method's
            // own transaction begins.
            advisor.setOrder(Math.min(advisor.getOrder(), LOWEST_PRECEDENCE - 1));
        }
        // A cached method may roll its own transaction back and still return what it read there. Spring Boot would
        // give a listener bean only to the transaction manager that it makes itself.
        if (bean instanceof ConfigurableTransactionManager transactions) {
            transactions.addListener(new TransactionExecutionListener() {
                @Override
                public void beforeRollback(TransactionExecution transaction) {
                    Call.spoilLoads();
                }
            });
        }
        return bean;
    }

    @Override
    public int getOrder() {
        return LOWEST_PRECEDENCE;
    }

    private record Tracked(MethodInvocation invocation, Call call) implements MethodInvocation {
        @Override
        public Object proceed() throws Throwable {
            // Other advice looks for the invocation on its thread, which after a wait for a future is another one.
            Object result = call.enter(true, unused -> ExposeInvocationInterceptor.INSTANCE.invoke(invocation));
            if (call.mayReturnFuture() && result instanceof CompletableFuture<?> future) {
                call.setCallersTransaction(Transactions.pending());
                return call.resumeAfter(future);
            }
            return result;
        }

        @Override
        public Method getMethod() {
            return invocation.getMethod();
        }

        @Override
        public Object[] getArguments() {
            return invocation.getArguments();
        }

        @Override
        public Object getThis() {
            return invocation.getThis();
        }

        @Override
        public AccessibleObject getStaticPart() {
            return invocation.getStaticPart();
        }
    }
}
