package snowshed.spring;

/** A refusal by the server, or a failure to reach it. Spring hands it to the {@code CacheErrorHandler}. */
public final class SnowshedException extends RuntimeException {
    private static final long serialVersionUID = 1;

    SnowshedException(String message, Throwable cause) {
        super(message, cause);
    }

    /** The first word of the server's error, such as {@code TIMEOUT} or {@code OVERLOADED}; or {@code CONNECTION}. */
    public String getCode() {
        return getMessage().split(" ", 2)[0];
    }

    boolean isOutOfReach() {
        return getCode().equals("CONNECTION");
    }
}
