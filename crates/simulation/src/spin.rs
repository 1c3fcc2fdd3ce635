//! Notices nodes that call the store without end. On a link with no latency that would stop the clock, and the run.

use std::time::Duration;

use parking_lot::Mutex;

/// Far more calls than a fleet has reason to make at one instant.
const MAX_CALLS: u32 = 5000;

#[derive(Default)]
pub struct Spin(Mutex<(Duration, u32)>);

impl Spin {
    /// Counts a call, and says whether the fleet has ever spun.
    pub fn count(&self, now: Duration) -> bool {
        let (instant, calls) = &mut *self.0.lock();
        if *calls < MAX_CALLS {
            (*instant, *calls) = (now, if *instant == now { *calls + 1 } else { 1 });
        }
        *calls == MAX_CALLS
    }

    /// When the fleet spun, if it did.
    pub fn time(&self) -> Option<Duration> {
        let (instant, calls) = *self.0.lock();
        (calls == MAX_CALLS).then_some(instant)
    }
}
