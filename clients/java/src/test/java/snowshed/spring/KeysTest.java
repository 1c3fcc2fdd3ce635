package snowshed.spring;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import java.nio.charset.StandardCharsets;
import java.sql.Timestamp;
import java.time.DayOfWeek;
import java.time.Instant;
import java.time.LocalTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Date;
import java.util.HashMap;
import java.util.LinkedHashSet;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Optional;
import java.util.Set;
import java.util.UUID;
import org.junit.jupiter.api.Test;
import org.springframework.cache.interceptor.SimpleKey;
import org.springframework.data.domain.PageRequest;
import org.springframework.data.domain.Pageable;
import org.springframework.data.domain.Sort;

class KeysTest {
    private record Pair(Object first, Object second) { }

    @Test
    void keysHaveTheTextsThatStoredValuesAreUnder() {
        assertEquals("42", Keys.text(42));
        assertEquals("42", Keys.text(42L));
        assertEquals("\"42\"", Keys.text("42"));
        assertEquals("ann@example.com", Keys.text("ann@example.com"));
        assertEquals("(7,\"a%003ab\",?)", Keys.text(new SimpleKey(7, "a:b", null)));
        assertEquals("java.time.DayOfWeek(MONDAY)", Keys.text(DayOfWeek.MONDAY));
        assertEquals("Set(a,b)", Keys.text(new LinkedHashSet<>(List.of("b", "a"))));
        assertEquals("Map((a,1),(b,2))", Keys.text(Map.of("b", 2, "a", 1)));
        assertEquals("PageRequest(2,20,Sort())", Keys.text(PageRequest.of(2, 20)));
        assertEquals("Array(1,2)", Keys.text(new int[] {1, 2}));
        assertEquals("snowshed.spring.KeysTest$Pair(1,Boolean(\"true\"))", Keys.text(new Pair(1, true)));
    }

    @Test
    void keysThatDifferHaveTextsThatDiffer() {
        List<Object> parts = Arrays.asList(null, "null", "?", "", " ", "a", 'a', "a,a", "\"", "\",\"", "%0022", ":",
                "\ud800", "\ud801", "\ud83d\ude00", "\ud83d\ude01", 1, "1", 1.0, 1.0f, true, "true", "()", "MONDAY",
                DayOfWeek.MONDAY, LocalTime.NOON, new UUID(0, 0), new UUID(0, 0).toString(), Locale.UK, Locale.US,
                SimpleKey.EMPTY, List.of(), Set.of(), Optional.empty(), Optional.of("a"), "a".repeat(1025),
                Map.of(), Map.of("a", 1), Map.of(1, "a"), new Date(0), Timestamp.from(Instant.ofEpochSecond(0, 1)),
                Pageable.unpaged(), Pageable.unpaged(Sort.by("a")), PageRequest.of(0, 1), PageRequest.of(1, 1),
                PageRequest.of(0, 1, Sort.by("a")), Sort.by("a", "b"), Sort.by("a: ASC,b"), Sort.by("a").descending(),
                Sort.by("a"), Sort.by(Sort.Order.by("a").ignoreCase()), Sort.by(Sort.Order.by("a").nullsLast()));
        var keys = new ArrayList<>(parts);
        for (Object first : parts) {
            keys.add(new SimpleKey(new Object[] {first}));
            for (Object second : parts) {
                keys.addAll(List.of(new SimpleKey(first, second), new Pair(first, second)));
                keys.add(Arrays.asList(first, second));
            }
        }
        var seen = new HashMap<String, Object>();
        for (Object key : keys) {
            byte[] sent = Keys.text(key).getBytes(StandardCharsets.UTF_8);
            String text = new String(sent, StandardCharsets.UTF_8);
            assertFalse(seen.containsKey(text), () -> key + " and " + seen.get(text));
            assertTrue(sent.length <= 1024 && !text.contains(":"), text);
            seen.put(text, key);
        }
    }

    @Test
    void aKeyWithNoStableTextIsAnError() {
        var error = assertThrows(IllegalArgumentException.class, () -> Keys.text(List.of(new StringBuilder("a"))));
        assertTrue(error.getMessage().contains("java.lang.StringBuilder"));
        var endless = new ArrayList<Object>();
        endless.add(endless);
        assertThrows(IllegalArgumentException.class, () -> Keys.text(endless));
    }
}
