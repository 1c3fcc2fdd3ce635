package snowshed.spring;

import java.time.Duration;
import org.springframework.beans.factory.ObjectProvider;
import org.springframework.boot.autoconfigure.AutoConfiguration;
import org.springframework.boot.autoconfigure.condition.ConditionalOnProperty;
import org.springframework.boot.context.properties.bind.Binder;
import org.springframework.boot.ssl.SslBundles;
import org.springframework.cache.interceptor.CacheInterceptor;
import org.springframework.context.ApplicationContext;
import org.springframework.context.annotation.Bean;
import org.springframework.util.function.SingletonSupplier;

/** Makes snowshed the application's cache if {@code snowshed.cache.url} is set. */
@AutoConfiguration(beforeName = {
    "org.springframework.boot.autoconfigure.cache.CacheAutoConfiguration",
    "org.springframework.boot.cache.autoconfigure.CacheAutoConfiguration"})
@ConditionalOnProperty("snowshed.cache.url")
public class SnowshedAutoConfiguration {
    private static final Duration DEFAULT_TIMEOUT = Duration.ofSeconds(30);

    @Bean
    SnowshedCacheManager snowshedCacheManager(ApplicationContext context, ObjectProvider<SslBundles> bundles) {
        Binder settings = Binder.get(context.getEnvironment());
        var connections = new Connections(
                settings.bind("snowshed.cache.url", String.class).orElse(""),
                settings.bind("snowshed.cache.ssl-bundle", String.class)
                        .map(name -> bundles.getObject().getBundle(name).createSslContext()).orElse(null));
        Duration timeout = settings.bind("snowshed.cache.timeout", Duration.class).orElse(DEFAULT_TIMEOUT);
        return new SnowshedCacheManager(new Server(connections, timeout), context.getClassLoader(),
                SingletonSupplier.of(() -> context.getBeanProvider(CacheInterceptor.class)
                        .getIfUnique(CacheInterceptor::new).getErrorHandler()));
    }

    @Bean
    static CallTracker snowshedCallTracker() {
        return new CallTracker();
    }
}
