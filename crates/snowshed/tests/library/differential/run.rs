//! One seed's operations on one store. Each is chosen by the seed and the replies so far, so two stores
//! get the same ones until they first differ.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::Duration;

use snowshed::Timestamp;
use snowshed::testing::*;
use tokio::sync::mpsc;

use super::OPERATIONS;
use super::control::ControlMemory;
use super::entries::EntriesMemory;

pub const NODES: [u64; 4] = [1, 2, 0xabc, u64::MAX];

/// A store, and what can be done to it from outside.
pub struct Side<'a> {
    pub store: Arc<dyn Store>,
    pub flush: &'a dyn Fn(),
    /// Keeps the data, under a new replication id.
    pub fail_over: &'a dyn Fn(),
    pub set_clock: &'a dyn Fn(Timestamp),
}

pub struct Run<'a> {
    side: Side<'a>,
    pub store: Arc<dyn Store>,
    pub dice: fastrand::Rng,
    pub now: Timestamp,
    pub entries: EntriesMemory,
    pub control: ControlMemory,
    lines: Vec<String>,
    /// Epochs are random, so the transcript numbers them in the order in which they show.
    epochs: Vec<String>,
}

impl<'a> Run<'a> {
    /// A line for each operation and its reply, then one for each push to each node.
    pub async fn transcript(side: Side<'a>, now: Timestamp, seed: u64) -> Vec<String> {
        (side.set_clock)(now);
        (side.flush)();
        let (store, dice) = (side.store.clone(), fastrand::Rng::with_seed(seed));
        let (entries, control, lines, epochs) = Default::default();
        let mut run = Self { side, store, dice, now, entries, control, lines, epochs };

        let mut listeners = Vec::new();
        for node in NODES {
            let (store, (sender, mut pushes)) = (run.store.clone(), mpsc::unbounded_channel());
            let sink = Arc::new(move |push| drop(sender.send(push)));
            let task = tokio::spawn(async move { store.listen(node, sink).await });
            assert_eq!(pushes.recv().await, Some(Push::Listening));
            listeners.push((node, pushes, task));
        }
        // Each seed leans to one part, so that it gets deep into that.
        let favourite = run.dice.u8(0..3);
        for _ in 0..OPERATIONS {
            run.operate(favourite).await;
        }
        let last = run.push_to_all().await;
        for (node, mut pushes, task) in listeners {
            loop {
                match pushes.recv().await.expect("the connection for pushes failed") {
                    push if push == last => break,
                    Push::Round { from, to, mut records } => {
                        abridge(&mut records);
                        run.note(("push", node), Push::Round { from, to, records });
                    }
                    push => run.note(("push", node), push),
                }
            }
            task.abort();
        }
        run.lines
    }

    async fn operate(&mut self, favourite: u8) {
        let part = if self.one_in(4) { self.dice.u8(0..3) } else { favourite };
        match (self.dice.u8(0..200), part) {
            (0, _) => {
                (self.side.flush)();
                self.note("flush", ());
            }
            (1, _) => {
                (self.side.fail_over)();
                self.entries.note_failover();
                self.note("failover", ());
            }
            (2..20, _) => {
                let span = self.pick(&[25, 25, 25, 50, 100, 100, 250, 500, 1000, 5000, 60_000]);
                self.wait(Duration::from_millis(span)).await;
            }
            (_, 0) => self.use_entries().await,
            (_, 1) => self.use_log().await,
            _ => self.use_permits().await,
        }
    }

    pub async fn wait(&mut self, span: Duration) {
        self.now += span;
        (self.side.set_clock)(self.now);
        tokio::time::advance(span).await;
        self.note("wait", span);
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.dice.usize(..choices.len())].clone()
    }

    pub fn one_in(&mut self, count: u8) -> bool {
        self.dice.u8(..count) == 0
    }

    /// Like every wait, these are multiples of 25 ms, so that operations often fall right on an end.
    pub fn span(&mut self) -> Duration {
        Duration::from_millis(self.pick(&[25, 100, 500, 1000, 3000, 3000, 60_000]))
    }

    pub fn note(&mut self, request: impl Debug, reply: impl Debug) {
        let line = format!("{request:?} -> {reply:?}");
        let mut parts = line.split("epoch: ");
        let mut numbered = parts.next().unwrap_or_default().to_owned();
        for part in parts {
            let (epoch, rest) = part.split_at(part.find([',', ' ']).unwrap());
            if !self.epochs.iter().any(|known| known == epoch) {
                self.epochs.push(epoch.into());
            }
            let number = self.epochs.iter().position(|known| known == epoch).unwrap();
            numbered += &format!("epoch: #{number}{rest}");
        }
        self.lines.push(numbered);
    }
}

/// Makes large records fit for the transcript: each keeps its start, and gains its length.
pub fn abridge(records: &mut [Vec<u8>]) {
    for record in records.iter_mut().filter(|record| record.len() > 8) {
        *record = [&record[..4], &record.len().to_be_bytes()].concat();
    }
}
