//! Fleets of real `snowshed serve` processes, driven through RESP and counted at the origin.
//!
//! Times are printed (`--nocapture` shows them), and asserted only where a busy machine can't change the verdict.

mod bad_keys;
mod changes;
mod claims;
mod client;
mod connections;
mod faults;
mod follow;
mod identity;
mod idle;
mod large_values;
mod mixed;
mod node;
mod one_load;
mod outage;
mod overload;
mod pins;
mod reload;
mod replicas;
mod scheduled_cutover;
mod shares;
mod tags;
mod upgrade;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Duration;

/// Runs `test` while each of `chores` is done over and over, on a thread of its own, with a `pause` between.
fn while_repeating<T>(
    pause: Duration,
    chores: impl IntoIterator<Item = impl FnMut() + Send>,
    test: impl FnOnce() -> T,
) -> T {
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let stopped = &AtomicBool::new(false);
    thread::scope(|scope| {
        let _stop = Stop(stopped);
        for mut chore in chores {
            scope.spawn(move || {
                while !stopped.load(Relaxed) {
                    chore();
                    thread::sleep(pause);
                }
            });
        }
        test()
    })
}
