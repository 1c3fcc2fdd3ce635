//! Asks a contender for a row, and judges its answer against what the table held.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use snowshed::{BoxError, Cache};
use tokio::time::{Instant, timeout_at};

use super::baseline::Baseline;
use super::figures::{Answer, Verdict};
use super::midnight::Midnight;
use super::repricing::Repricing;
use super::sandbox::{Row, product};
use super::workload::DEADLINE;

/// What the table holds during a scene.
#[derive(Clone)]
pub enum Truth {
    Products,
    Rates(Midnight),
    Repriced(Arc<Repricing>),
}

pub enum Contender {
    Baseline(Baseline),
    Snowshed(Vec<Cache<u64, Row>>),
}

impl Contender {
    pub async fn warm(&self, ids: Vec<u64>) -> Result<(), BoxError> {
        match self {
            Self::Baseline(baseline) => baseline.warm(&ids).await,
            Self::Snowshed(caches) => Ok(caches[0].warm(ids).await?),
        }
    }

    async fn get(&self, node: usize, id: u64) -> Result<Option<Row>, BoxError> {
        match self {
            Self::Baseline(baseline) => baseline.get(node, id).await,
            Self::Snowshed(caches) => Ok(caches[node].get(&id).await?.as_deref().copied()),
        }
    }

    pub async fn answer(&self, node: usize, id: u64, due: Instant, truth: &Truth) -> Answer {
        let (started, send_delay) = (Timestamp::now(), due.elapsed());
        let mut staleness = Duration::ZERO;
        let verdict = match timeout_at(due + DEADLINE, self.get(node, id)).await {
            Ok(Ok(row)) => {
                if let Truth::Repriced(repricing) = truth {
                    staleness = repricing.staleness(id, row, started);
                }
                judge(id, row, truth, started, Timestamp::now())
            }
            Ok(Err(error)) => Verdict::Failed(error.to_string()),
            Err(_) => Verdict::Failed(format!("no answer in {DEADLINE:?}")),
        };
        Answer { send_delay, latency: due.elapsed(), staleness, verdict }
    }
}

fn judge(
    id: u64,
    row: Option<Row>,
    truth: &Truth,
    started: Timestamp,
    ended: Timestamp,
) -> Verdict {
    let right = match truth {
        Truth::Products => row == product(id),
        Truth::Rates(midnight) => {
            row.is_some_and(|row| row.id == id && midnight.allows(row.amount, started, ended))
        }
        Truth::Repriced(repricing) => repricing.allows(id, row, started, ended),
    };
    if right { Verdict::Right } else { Verdict::Wrong }
}

#[cfg(test)]
mod tests {
    use jiff::SignedDuration;

    use super::super::sandbox::{NEW_RATE, OLD_RATE};
    use super::*;

    #[test]
    fn a_rate_is_wrong_only_on_the_wrong_side_of_midnight() {
        let second = |second| Timestamp::from_second(second).unwrap();
        let midnight = Midnight { instant: second(100), lead: [SignedDuration::from_secs(10); 2] };
        let right = |amount, started, ended| {
            let row = Some(Row { id: 1000, amount });
            judge(1000, row, &Truth::Rates(midnight), second(started), second(ended))
                == Verdict::Right
        };
        assert!(right(OLD_RATE, 88, 89) && !right(NEW_RATE, 88, 89));
        assert!(right(OLD_RATE, 89, 91) && right(NEW_RATE, 89, 91));
        assert!(!right(OLD_RATE, 90, 91) && right(NEW_RATE, 90, 91));
    }

    #[test]
    fn a_hidden_invented_or_mistaken_product_is_wrong() {
        let right = |id, row| {
            judge(id, row, &Truth::Products, Timestamp::MIN, Timestamp::MAX) == Verdict::Right
        };
        assert!(right(1000, product(1000)) && right(1001, None));
        assert!(!right(1000, None) && !right(1001, product(1000)) && !right(2000, product(1000)));
    }
}
