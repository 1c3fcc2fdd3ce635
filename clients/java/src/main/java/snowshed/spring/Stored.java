package snowshed.spring;

import java.io.ByteArrayInputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.ObjectOutputStream;
import java.util.List;
import org.apache.commons.logging.LogFactory;
import org.springframework.cache.Cache;
import org.springframework.core.ConfigurableObjectInputStream;

/**
 * What is stored for a key. The server doesn't tell readers a value's tags, so those that it took on from other values
 * are kept beside it, for the values that are built from it in turn.
 */
record Stored(Object value, List<String> tags) implements Cache.ValueWrapper {
    static final Stored ABSENCE = new Stored(null, List.of());
    /** The server's limit on a command, less room for a fill's other words. */
    private static final int MAX_BYTES = 16 * 1024 * 1024 - 1024;

    @Override
    public Object get() {
        return value;
    }

    /** Null if the classes have changed since these bytes were stored. */
    static Stored decode(byte[] bytes, ClassLoader classLoader) {
        try (var input = new ConfigurableObjectInputStream(new ByteArrayInputStream(bytes), classLoader)) {
            return new Stored(input.readObject(), List.of((String[]) input.readObject()));
        } catch (IOException | ClassNotFoundException | RuntimeException | LinkageError error) {
            LogFactory.getLog(Stored.class).debug("A cached value can't be read, so it is a miss", error);
            return null;
        }
    }

    /** Null for an absence. One with tags has no bytes to keep them in, so it is stored as a value. */
    byte[] encode(String cache) {
        if (value == null && tags.isEmpty()) {
            return null;
        }
        var bytes = new ByteArrayOutputStream();
        try (var output = new ObjectOutputStream(bytes)) {
            output.writeObject(value);
            output.writeObject(tags.toArray(String[]::new));
        } catch (IOException error) {
            throw new IllegalArgumentException("a value of the cache " + cache + " is not Serializable", error);
        }
        if (bytes.size() > MAX_BYTES) {
            throw new IllegalArgumentException("a value of the cache " + cache + " is over 16 MiB");
        }
        return bytes.toByteArray();
    }
}
