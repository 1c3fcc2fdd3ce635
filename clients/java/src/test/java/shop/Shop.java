package shop;

import java.util.Optional;
import java.util.concurrent.Callable;
import java.util.concurrent.CompletableFuture;
import java.util.function.Supplier;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.cache.annotation.CacheEvict;
import org.springframework.cache.annotation.CachePut;
import org.springframework.cache.annotation.Cacheable;
import org.springframework.cache.annotation.EnableCaching;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.stereotype.Service;
import org.springframework.transaction.annotation.EnableTransactionManagement;
import org.springframework.transaction.annotation.Propagation;
import org.springframework.transaction.annotation.Transactional;
import reactor.core.publisher.Mono;

/** An application that knows nothing of snowshed. Left to itself, Spring would put its caching inside transactions. */
@SpringBootApplication(proxyBeanMethods = false)
@EnableTransactionManagement
@EnableCaching
public class Shop {
    static ConfigurableApplicationContext start(String... settings) {
        return SpringApplication.run(Shop.class, settings);
    }

    /** Each method runs the body that a test gives it. */
    @Service
    public static class Films {
        @Cacheable(cacheNames = "film", key = "#key")
        public <T> T plain(Object key, Callable<T> body) throws Exception {
            return body.call();
        }

        @Cacheable(cacheNames = "film", key = "#key", sync = true)
        public <T> T sync(Object key, Callable<T> body) throws Exception {
            return body.call();
        }

        @Cacheable(cacheNames = "film", key = "#key", unless = "#result == 'draft'")
        public String unlessDraft(Object key, Callable<String> body) throws Exception {
            return body.call();
        }

        @Cacheable(cacheNames = "film", key = "#key")
        public Optional<String> optional(Object key, Callable<String> body) throws Exception {
            return Optional.ofNullable(body.call());
        }

        @Cacheable(cacheNames = "film", key = "#key")
        @Transactional
        public String transactional(Object key, Callable<String> body) throws Exception {
            return body.call();
        }

        @Cacheable(cacheNames = "narrow", key = "#key")
        public String narrow(Object key, Callable<String> body) throws Exception {
            return body.call();
        }

        @Cacheable(cacheNames = "film", key = "#key", condition = "#key > 0")
        public String ifPositive(long key, Callable<String> body) throws Exception {
            return body.call();
        }

        @Cacheable(cacheNames = "film", key = "#key", unless = "#result == 'draft'")
        public CompletableFuture<String> future(Object key, Supplier<CompletableFuture<String>> body) {
            return body.get();
        }

        @Cacheable(cacheNames = "film", key = "#key", sync = true)
        public CompletableFuture<String> syncFuture(Object key, Supplier<CompletableFuture<String>> body) {
            return body.get();
        }

        @Cacheable("film")
        public Mono<String> mono(Object key) {
            return Mono.just("Alien");
        }

        @Cacheable(cacheNames = "page", key = "#key")
        public String page(Object key, Callable<String> body) throws Exception {
            return body.call();
        }

        @CacheEvict(cacheNames = "film", key = "#key")
        public CompletableFuture<String> evictWhenDone(Object key, CompletableFuture<String> work) {
            return work;
        }

        @CacheEvict(cacheNames = "film", key = "#key")
        @Transactional(propagation = Propagation.REQUIRES_NEW)
        public void evictInOwnTransaction(Object key, Callable<?> body) throws Exception {
            body.call();
        }

        @CacheEvict("unknown")
        public void evictFromUnknownCache(Object key) {
        }

        @Cacheable("film")
        public String joined(String first, String second) {
            return first + "|" + second;
        }

        @CacheEvict(cacheNames = "film", key = "#key")
        public void evict(Object key) {
        }

        @CacheEvict(cacheNames = "film", key = "#key", beforeInvocation = true)
        @Transactional
        public void evictBefore(Object key, Callable<?> body) throws Exception {
            body.call();
        }

        @CacheEvict(cacheNames = "film", allEntries = true)
        public void evictAll() {
        }

        @CachePut(cacheNames = "film", key = "#key")
        public String put(Object key, Callable<String> body) throws Exception {
            return body.call();
        }
    }
}
