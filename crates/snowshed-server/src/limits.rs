//! Every limit on what a client may bring. `docs/resp.md` and `docs/http.md` state them.

use std::time::Duration;

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// One RESP command, or all the commands of one `MULTI`.
pub const COMMAND_BYTES: usize = 16 * MIB;
/// One inline command, or any command before `AUTH`.
pub const SMALL_COMMAND_BYTES: usize = 64 * KIB;
/// The arguments of one RESP command.
pub const ARGUMENTS: usize = 200_000;
/// Commands taken from a client that is not yet reading its replies.
pub const PIPELINE_BYTES: usize = 64 * MIB;
/// Replies that are gathered before they are written.
pub const REPLY_BYTES: usize = 256 * KIB;
/// The values that an `MGET` holds back, so that it can still fail as a whole.
pub const HELD_ARRAY_BYTES: usize = 32 * MIB;

/// The misses that one connection waits for at a time.
pub const MISSES: usize = 1000;
/// The same, for a cache that has not yet loaded this many to show how large values are.
pub const FIRST_MISSES: usize = 128;
/// Of such a cache, only one connection at a time loads more than this many. The others wait this long.
pub const FEW_MISSES: usize = 8;
pub const FIRST_LOAD_WAIT: Duration = Duration::from_secs(2);
/// What those misses are expected to weigh, going by the values last loaded.
pub const MISS_BYTES: usize = 32 * MIB;
/// What they may weigh if they turn out to be far larger. The keys past it are overloaded.
pub const MOST_MISS_BYTES: usize = 192 * MIB;
/// What the large loads of one cache are expected to weigh, on all connections together.
pub const LOADING_BYTES: usize = 64 * MIB;
/// The keys of consecutive `DEL`s, and the tags of `SHED.PURGE`s, that are invalidated together.
pub const DELETES: usize = 10_000;

/// The claims that wait on one connection.
pub const CLAIMS: usize = 10_000;
/// The replies that are held back behind a claim that waits.
pub const BEHIND_CLAIM_BYTES: usize = 16 * MIB;
/// What is kept of the message of a `SHED.FAIL`.
pub const FAILURE_BYTES: usize = KIB;

/// An HTTP request's line and headers.
pub const HEAD_BYTES: usize = 128 * KIB;
/// An HTTP request's body.
pub const BODY_BYTES: usize = 16 * MIB;
/// An HTTP response's body that needs no reservation.
pub const SMALL_BODY_BYTES: usize = 16 * KIB;
/// The keys of one HTTP read.
pub const BATCH_KEYS: usize = 1000;
/// The reply to one HTTP read of many keys.
pub const BATCH_BYTES: usize = 64 * MIB;
/// How long an HTTP connection may be idle. It is longer than a load balancer's usual minute.
pub const HTTP_IDLE: Duration = Duration::from_secs(75);

/// What a connection's buffers hold without drawing on [`SHARED_BUFFER_BYTES`].
pub const FREE_BUFFER_BYTES: usize = 128 * KIB;
/// What the buffers of all connections hold beyond that, together.
pub const SHARED_BUFFER_BYTES: usize = 192 * MIB;
/// The end of that budget is kept for connections that hold no more than this.
pub const MODEST_BUFFER_BYTES: usize = MIB;
/// How long a client may leave its buffers unmoved while that budget is short.
pub const STALL: Duration = Duration::from_millis(500);

/// HTTP connections past `max_connections`, which are answered only for probes and metrics.
pub const SPARE_CONNECTIONS: usize = 128;
/// How long each of those may last.
pub const SPARE_CONNECTION_LIFE: Duration = Duration::from_secs(3);

/// A token or a JWT.
pub const TOKEN_BYTES: usize = 16 * KIB;
/// The verified JWTs that are remembered.
pub const VERIFIED_TOKENS: usize = 50_000;

/// The answer of a `jwks_url`, and the keys in it.
pub const JWKS_BYTES: usize = MIB;
pub const JWKS_KEYS: usize = 100;
/// How long that may take to come.
pub const JWKS_TIMEOUT: Duration = Duration::from_secs(3);
/// How often it is fetched unasked.
pub const JWKS_LIFE: Duration = Duration::from_secs(300);
/// The least time between two fetches that tokens cause, and the pause after one that failed.
pub const JWKS_PAUSE: Duration = Duration::from_secs(5);

/// How long a reload waits for databases to say whether they take its new queries.
pub const TRYING_QUERIES: Duration = Duration::from_secs(3);

/// How long an idle connection outlasts its port, since a request may be on its way.
pub const LAST_REQUEST: Duration = Duration::from_millis(250);
/// How long requests under way may take once the server has been told to stop.
pub const DRAIN: Duration = Duration::from_secs(15);
