package snowshed.spring;

import java.util.Collection;

/** The right to load one key. Exactly one of its methods is called, once. */
non-sealed interface Right extends Claims.Answer {
    /** Stores a value's bytes, or null for an absence, unless the key was invalidated since the claim. */
    default void fill(byte[] bytes, Collection<String> tags) {
        handOn();
    }

    /** Lets the next caller load. */
    void handOn();
}
