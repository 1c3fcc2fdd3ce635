//! What the database is told to hold one piece of work to.

use std::time::Duration;

/// The database's limit is at least this much later than the call's own, which thus comes first.
const MARGIN_MILLIS: u128 = 100;
/// Limits are multiples of this, so that a session's seldom has to change.
const STEP_MILLIS: u128 = 500;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Terms {
    time_limit_millis: Option<u32>,
    pub(super) refuses_row_security: bool,
}

impl Terms {
    pub(super) fn new(time_left: Option<Duration>, refuses_row_security: bool) -> Self {
        let limit = |left: Duration| {
            let millis = (left.as_millis() + MARGIN_MILLIS).next_multiple_of(STEP_MILLIS);
            millis.min(i32::MAX as u128) as u32
        };
        Self { time_limit_millis: time_left.map(limit), refuses_row_security }
    }

    /// The limit for a session that came with one of its `own`, which is never raised. As in the
    /// databases' settings, it is in milliseconds, and 0 is none.
    pub(super) fn time_limit(self, own: u32) -> u32 {
        match (self.time_limit_millis, own) {
            (None, own) => own,
            (Some(limit), 0) => limit,
            (Some(limit), own) => limit.min(own),
        }
    }
}
