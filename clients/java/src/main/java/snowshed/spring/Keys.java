package snowshed.spring;

import static java.nio.charset.StandardCharsets.UTF_8;
import static java.util.stream.Collectors.joining;

import java.lang.reflect.RecordComponent;
import java.math.BigDecimal;
import java.math.BigInteger;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.sql.Timestamp;
import java.time.Duration;
import java.time.Instant;
import java.time.LocalDate;
import java.time.LocalDateTime;
import java.time.LocalTime;
import java.time.OffsetDateTime;
import java.time.Year;
import java.time.YearMonth;
import java.time.ZonedDateTime;
import java.util.Arrays;
import java.util.Currency;
import java.util.Date;
import java.util.HexFormat;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.UUID;
import java.util.regex.Pattern;
import java.util.stream.Stream;
import java.util.stream.StreamSupport;
import org.springframework.beans.BeanWrapperImpl;
import org.springframework.beans.DirectFieldAccessor;
import org.springframework.cache.interceptor.SimpleKey;
import org.springframework.util.ObjectUtils;
import org.springframework.util.ReflectionUtils;

/**
 * A key's text, which is the same in every JVM and differs for keys that differ. It never has a colon, so it can't be
 * taken for part of a cache's name.
 */
final class Keys {
    private static final int MAX_BYTES = 1024;
    private static final int MAX_DEPTH = 16;
    private static final Pattern WORD = Pattern.compile("[A-Za-z][A-Za-z0-9_.@-]*");
    private static final Pattern RESERVED = Pattern.compile("[%\":\\p{Cc}\\p{Cs}]");
    private static final Set<Class<?>> INTEGERS =
            Set.of(Byte.class, Short.class, Integer.class, Long.class, BigInteger.class);
    /** Their {@code toString} is specified, and leaves nothing out. */
    private static final Set<Class<?>> PRINTABLE = Set.of(Boolean.class, Character.class, UUID.class, BigDecimal.class,
            Currency.class, Duration.class, Instant.class, LocalDate.class, LocalDateTime.class, LocalTime.class,
            OffsetDateTime.class, Year.class, YearMonth.class, ZonedDateTime.class);
    /** Spring Data's classes go by their names, since an application may not have them. */
    private static final String SORT = "org.springframework.data.domain.Sort";
    private static final Map<String, List<String>> PAGING = Map.of(
            "org.springframework.data.domain.PageRequest", List.of("pageNumber", "pageSize", "sort"),
            "org.springframework.data.domain.Unpaged", List.of("sort"),
            SORT + "$Order", List.of("property", "direction", "ignoreCase", "nullHandling"));

    private Keys() {
    }

    static String text(Object key) {
        String text = text(key, 0);
        byte[] bytes = text.getBytes(UTF_8);
        try {
            return bytes.length <= MAX_BYTES
                    ? text : "#" + HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(bytes));
        } catch (NoSuchAlgorithmException error) {
            throw new IllegalStateException("every JVM has SHA-256", error);
        }
    }

    private static String text(Object key, int depth) {
        if (depth > MAX_DEPTH) {
            throw new IllegalArgumentException("a cache key can be nested " + MAX_DEPTH + " deep at most");
        }
        if (key == null) {
            return "?";
        }
        Class<?> type = key.getClass();
        if (key instanceof String string) {
            return WORD.matcher(string).matches() ? string : '"' + escape(string) + '"';
        }
        if (INTEGERS.contains(type)) {
            return key.toString();
        }
        if (PRINTABLE.contains(type)) {
            return type.getSimpleName() + "(\"" + escape(key.toString()) + "\")";
        }
        // The decimal text of some differs between versions of Java.
        if (key instanceof Double || key instanceof Float) {
            return type.getSimpleName() + "(" + Double.toHexString(((Number) key).doubleValue()) + ")";
        }
        if (key instanceof Locale locale) {
            return "Locale" + parts(Stream.of(locale.toLanguageTag(), locale.getVariant()), depth);
        }
        if (key instanceof Enum<?> constant) {
            return constant.getDeclaringClass().getName() + "(" + constant.name() + ")";
        }
        if (type == SimpleKey.class) {
            return parts(Arrays.stream((Object[]) new DirectFieldAccessor(key).getPropertyValue("params")), depth);
        }
        if (key instanceof Optional<?> optional) {
            return "Optional" + parts(optional.stream(), depth);
        }
        if (key instanceof List<?> list) {
            return "List" + parts(list.stream(), depth);
        }
        if (key instanceof Set<?> set) {
            return set.stream().map(part -> text(part, depth + 1)).sorted().collect(joining(",", "Set(", ")"));
        }
        if (key instanceof Map<?, ?> map) {
            return map.entrySet().stream().map(it -> parts(Stream.of(it.getKey(), it.getValue()), depth)).sorted()
                    .collect(joining(",", "Map(", ")"));
        }
        if (key instanceof Date date) {
            int finerNanos = key instanceof Timestamp timestamp ? timestamp.getNanos() % 1_000_000 : 0;
            return "Date(" + date.getTime() + "," + finerNanos + ")";
        }
        if (type.getName().equals(SORT)) {
            return "Sort" + parts(StreamSupport.stream(((Iterable<?>) key).spliterator(), false), depth);
        }
        if (PAGING.containsKey(type.getName())) {
            var properties = new BeanWrapperImpl(key);
            return type.getSimpleName()
                    + parts(PAGING.get(type.getName()).stream().map(properties::getPropertyValue), depth);
        }
        if (type.isArray()) {
            return "Array" + parts(Arrays.stream(ObjectUtils.toObjectArray(key)), depth);
        }
        if (type.isRecord()) {
            return type.getName() + parts(Arrays.stream(type.getRecordComponents()).map(it -> read(it, key)), depth);
        }
        throw new IllegalArgumentException("a " + type.getName() + " has no stable text, so it can't be part of a "
                + "cache key. Name its fields instead, as in key = \"{#query.genre, #query.year}\"");
    }

    private static String parts(Stream<?> parts, int depth) {
        return parts.map(part -> text(part, depth + 1)).collect(joining(",", "(", ")"));
    }

    private static Object read(RecordComponent component, Object owner) {
        var accessor = component.getAccessor();
        ReflectionUtils.makeAccessible(accessor);
        return ReflectionUtils.invokeMethod(accessor, owner);
    }

    private static String escape(String text) {
        return RESERVED.matcher(text).replaceAll(match -> "%" + HexFormat.of().toHexDigits(match.group().charAt(0)));
    }
}
