//! Random operations on the control key: presence, the log and its rounds, the catalog and permits.

use std::time::Duration;

use snowshed::testing::*;

use super::run::{NODES, Run, abridge};

/// What earlier replies have told, which later requests use.
#[derive(Default)]
pub struct ControlMemory {
    /// Positions that the log and the catalog have had, the latest last.
    heads: Vec<Position>,
    catalog_ends: Vec<Position>,
    serial: u64,
}

/// Puts what has no order of its own in order.
fn tidy(records: &mut Records) {
    match records {
        Records::Following(records) => abridge(records),
        Records::Gap(generations) => generations.sort(),
    }
}

impl Run<'_> {
    pub async fn use_log(&mut self) {
        let node = self.pick(&NODES);
        match self.dice.u8(0..200) {
            0..50 => self.renew(node).await,
            50..100 => self.append(node, 2).await,
            100..170 => {
                let at = self.head();
                let reply = self.store.report(node, at).await;
                self.note(("report", node, at), reply);
            }
            170..180 => {
                let reply = self.store.leave(node).await;
                self.note(("leave", node), reply);
            }
            180..190 => {
                let from = self.head();
                let mut records = self.store.read_log(from).await.unwrap();
                tidy(&mut records);
                self.note(("read_log", from), records);
            }
            // Enough to fill pages, and at times to trim the log.
            190 => {
                for _ in 0..self.pick(&[3, 3, 3, 2 * LOG_BYTES / PAGE_BYTES + 2]) {
                    self.append(node, PAGE_BYTES / 2).await;
                }
            }
            191..195 => {
                let reply = self.store.confirmed().await;
                self.note("confirmed", reply);
            }
            _ => {
                let mut nodes = self.store.nodes().await.unwrap();
                nodes.sort_by_key(|present| present.node);
                self.note("nodes", nodes);
            }
        }
    }

    /// Mostly the latest of `known`, and otherwise an earlier one, one too far, or none.
    fn position(&mut self, known: &[Position]) -> Position {
        let latest = known.last().copied().unwrap_or_default();
        match self.dice.u8(0..20) {
            0 => Position::default(),
            1 => Position { index: latest.index + 1, ..latest },
            2 | 3 => self.dice.choice(known).copied().unwrap_or_default(),
            4 | 5 => Position { index: latest.index.saturating_sub(1), ..latest },
            _ => latest,
        }
    }

    fn head(&mut self) -> Position {
        self.position(&self.control.heads.clone())
    }

    fn catalog_end(&mut self) -> Position {
        self.position(&self.control.catalog_ends.clone())
    }

    async fn renew(&mut self, node: u64) {
        let renewal = Renewal {
            node,
            name: format!("node {node}").into(),
            understands: node as u8,
            liveness: self.span(),
            longest: Duration::from_millis(self.pick(&[0, 100, 500, 500, 1000])),
            from: self.head(),
            catalog: self.catalog_end(),
            declare: Vec::from_iter(self.one_in(8).then(|| vec![self.dice.u8(0..6)])),
            permits: Vec::from_iter(self.dice.bool().then(|| ("db".into(), self.dice.u32(0..3)))),
        };
        let mut page = self.store.renew(&renewal).await.unwrap();
        self.control.heads.push(page.head);
        self.control.catalog_ends.push(page.catalog.end);
        page.nodes.sort();
        tidy(&mut page.records);
        page.marks.marks.sort();
        let marks = &mut page.marks.marks;
        self.note("marks", marks.len());
        marks.drain(marks.len().min(50)..marks.len().saturating_sub(50).max(marks.len().min(50)));
        self.note(renewal, page);
    }

    async fn append(&mut self, writer: u64, size: usize) {
        // Large records also have enough marks to make the store drop some.
        let marks =
            if size > 2 && self.one_in(4) { MARK_BYTES / 24 } else { self.pick(&[0, 1, 2, 200]) };
        let mut append = Append {
            marks: (0..marks).map(|_| TagId(self.dice.u64(..))).collect(),
            family_marks: Vec::from_iter(
                self.one_in(3).then(|| TagId(self.pick(&[0, 7, u64::MAX]))),
            ),
            writer,
            record: vec![self.dice.u8(..); size],
            cutovers: Vec::from_iter(self.one_in(5).then(|| self.pick(&["one", "two"]).into())),
            catalog: self.catalog_end(),
            longest: Duration::from_millis(self.pick(&[0, 500, 500, 1500])),
        };
        let reply = self.store.append(&append).await.unwrap();
        match &reply {
            Appended::Done(receipt) => self.control.heads.push(receipt.at),
            Appended::CatalogUnread(page) => self.control.catalog_ends.push(page.end),
        }
        abridge(std::slice::from_mut(&mut append.record));
        append.marks.truncate(2);
        self.note(append, reply);
    }

    pub async fn use_permits(&mut self) {
        let node = self.pick(&NODES);
        if self.one_in(5) {
            return self.renew(node).await;
        }
        // Either store may take nodes that began to wait at the same moment in any order. All of a
        // run's microseconds come to less than one millisecond, so its entries don't notice.
        self.wait(Duration::from_micros(1)).await;
        self.control.serial += 1;
        let count = self.dice.usize(0..=3);
        let mut lanes = Vec::new();
        for lane in self.dice.choose_multiple([LaneId::SCANS, LaneId(7), LaneId(u32::MAX)], count) {
            let (held, wanted) = (self.pick(&[0, 0, 0, 1, 1, 3]), self.pick(&[0, 1, 1, 2, 20]));
            lanes.push(LaneRequest { lane, held, wanted });
        }
        let (origin, limit, per_second) = self.pick(&[
            ("db", 16, None),
            ("db", 16, None),
            ("small", 5, None),
            ("slow", 9, Some(40)),
        ]);
        let request = PermitRequest {
            origin: origin.into(),
            node,
            epoch: self.head().epoch,
            serial: self.control.serial.saturating_sub(self.pick(&[0, 0, 0, 0, 0, 0, 0, 9])),
            lanes,
            kept: self.pick(&[0, 0, 1, 4, 8]),
            is_shared: self.one_in(4),
            limit,
            per_second,
        };
        let grant = self.store.permits(&request).await.unwrap();
        self.note(request, grant);
    }
}
