//! A run's only source of chance.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

/// Clones draw from one sequence.
#[derive(Clone)]
pub struct Dice(Arc<Mutex<fastrand::Rng>>);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(fastrand::Rng::with_seed(seed))))
    }

    pub fn number(&self, range: RangeInclusive<u64>) -> u64 {
        self.0.lock().u64(range)
    }

    pub fn seed(&self) -> u64 {
        self.number(0..=u64::MAX)
    }

    pub fn chance(&self, probability: f64) -> bool {
        self.0.lock().f64() < probability
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.0.lock().usize(..choices.len())].clone()
    }

    pub fn shuffle<T>(&self, items: &mut [T]) {
        self.0.lock().shuffle(items);
    }

    /// Whole milliseconds, which is as fine as tokio's timers are.
    pub fn up_to(&self, most: Duration) -> Duration {
        Duration::from_millis(self.number(0..=most.as_millis() as u64))
    }
}
