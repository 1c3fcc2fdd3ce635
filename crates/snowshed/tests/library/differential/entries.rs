//! Random operations on entries and blobs. `sizes` is left out, since each store counts its own overhead.

use std::time::Duration;

use snowshed::testing::*;

use super::run::Run;

const KEYS: [&str; 3] = ["a", "b", "c"];
const BLOBS: [&str; 2] = ["x", "y"];

/// What earlier replies have told, which later requests use.
#[derive(Default)]
pub struct EntriesMemory {
    last_token: u64,
    /// The last token from before the last failover.
    last_old_token: u64,
    /// The leases that were granted, and may have been lost or ended since. The latest is last.
    leases: Vec<Lease>,
    /// The tokens that left the values which were hit.
    fillers: Vec<u64>,
}

impl EntriesMemory {
    pub fn note_failover(&mut self) {
        self.last_old_token = self.last_token;
    }
}

fn key(name: &str) -> StoreKey {
    name.as_bytes().into()
}

impl Run<'_> {
    pub async fn use_entries(&mut self) {
        match self.dice.u8(0..40) {
            0..18 => self.claim().await,
            18..32 => self.settle().await,
            32..35 => {
                let (leases, length) = (self.some_leases(), self.span());
                let held = self.store.extend(&leases, length).await;
                self.note(("extend", leases, length), held);
            }
            35 => {
                let keys = [key(self.pick(&KEYS)), key(self.pick(&BLOBS))];
                let reply = self.store.delete(&keys).await;
                self.note(("delete", keys), reply);
            }
            36..38 => {
                let (blob, bytes) = (key(self.pick(&BLOBS)), self.bytes());
                // Redis keeps a key through the millisecond in which it ends, so no wait ends there.
                let life = self.dice.bool().then(|| self.span() + Duration::from_millis(10));
                let reply = self.store.write_blob(&blob, &bytes, life).await;
                self.note(("write", blob, bytes, life), reply);
            }
            _ => {
                let (blob, most) = (key(self.pick(&BLOBS)), self.pick(&[None, Some(1), Some(9)]));
                let reply = self.store.read_blob(&blob, most).await;
                self.note(("read", blob, most), reply);
            }
        }
    }

    fn bytes(&mut self) -> Vec<u8> {
        (0..self.dice.usize(0..4)).map(|_| self.pick(&[0, 1, 2, 255])).collect()
    }

    async fn claim(&mut self) {
        self.entries.last_token += 1;
        let mut claims = Vec::new();
        let count = self.dice.usize(1..=KEYS.len());
        for name in self.dice.choose_multiple(KEYS, count) {
            // Mostly one stamp, but enough of them to overflow the slots.
            let stamp = if self.one_in(3) { self.dice.u64(0..SLOTS as u64 + 2) } else { 0 };
            let lease = Lease { key: key(name), stamp, token: self.entries.last_token };
            let seen = self.entries.fillers.iter().rev().take(4).copied().collect::<Vec<_>>();
            let rejected = self.dice.choice(seen).filter(|_| !self.one_in(3));
            let failures_seen = self.pick(&[None, None, None, Some(0), Some(1), Some(2)]);
            claims.push(Claim { lease, rejected, failures_seen });
        }
        let length = self.span();
        let mut answers = self.store.claim(&claims, length).await;
        for (claim, answer) in claims.iter().zip(&mut answers) {
            match answer.as_mut().unwrap() {
                Claimed::Hit { life, filled_by, .. } => {
                    self.entries.fillers.push(*filled_by);
                    // Redis counts in milliseconds, and ends a value one early sooner than late.
                    *life = Duration::from_millis((life.as_millis() as u64).next_multiple_of(5));
                }
                Claimed::Busy { remaining, .. } => {
                    *remaining = Duration::from_millis(remaining.as_micros().div_ceil(1000) as u64);
                }
                Claimed::Failed(_) => {}
                Claimed::Leased | Claimed::LeasedAfter(_) => {
                    self.entries.leases.push(claim.lease.clone())
                }
            }
        }
        self.note((claims, length), answers);
    }

    /// Some of the latest leases, each for another key.
    fn some_leases(&mut self) -> Vec<Lease> {
        let latest = self.entries.leases.iter().rev().take(6).cloned();
        let mut leases: Vec<_> = latest.filter(|_| self.dice.bool()).collect();
        leases.sort_by_key(|lease| lease.key.clone());
        leases.dedup_by_key(|lease| lease.key.clone());
        leases
    }

    async fn settle(&mut self) {
        let mut settlements = Vec::new();
        for lease in self.some_leases() {
            let ending = match self.dice.u8(0..7) {
                0..3 => Ending::Fail(self.bytes()),
                3 => Ending::Release,
                _ => {
                    let end = self.now + self.span() - Duration::from_millis(100);
                    let life = if self.one_in(10) { Duration::ZERO } else { self.span() };
                    Ending::Fill { bytes: self.bytes(), life, ends: self.one_in(4).then_some(end) }
                }
            };
            settlements.push(Settlement { lease, ending, for_waiters: self.one_in(4) });
        }
        let mut held = self.store.settle(&settlements).await;
        // Redis may take a fill for a lease of an earlier primary, since nobody will ever read it.
        let mut leases = settlements.iter().map(|settlement| &settlement.lease);
        held.retain(|_| leases.next().unwrap().token > self.entries.last_old_token);
        self.note(settlements, held);
    }

    /// Makes a push that every node gets after all others, and returns it.
    pub async fn push_to_all(&self) -> Push {
        let lease = |token| Lease { key: key("last"), stamp: 0, token };
        for token in [1, 2] {
            self.store.claim(&[Claim::first(lease(token))], Duration::from_secs(1)).await;
        }
        let release = Settlement { lease: lease(1), ending: Ending::Release, for_waiters: false };
        self.store.settle(&[release]).await;
        Push::Wake(vec![key("last")])
    }
}
