package shop;

import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.ImportAutoConfiguration;
import org.springframework.boot.autoconfigure.ssl.SslAutoConfiguration;
import org.springframework.cache.annotation.EnableCaching;
import org.springframework.context.ConfigurableApplicationContext;
import org.springframework.context.annotation.Import;
import snowshed.spring.SnowshedAutoConfiguration;

/** The shop's cached methods with no database, which start much sooner. */
@EnableCaching
@Import(Shop.Films.class)
@ImportAutoConfiguration({SnowshedAutoConfiguration.class, SslAutoConfiguration.class})
class Bare {
    static ConfigurableApplicationContext start(String... settings) {
        return SpringApplication.run(Bare.class, settings);
    }
}
