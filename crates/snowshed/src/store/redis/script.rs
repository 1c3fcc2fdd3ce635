//! The Lua scripts, each put together from the files that it needs and the store's constants.

use std::sync::LazyLock;

use crate::store::*;

pub struct Script {
    pub source: String,
    /// The SHA-1 of the source, by which `EVALSHA` names it.
    pub hash: String,
}

/// Lets a script write when Redis is full. What these scripts add is small and bounded.
const WHEN_FULL: &str = "allow-oom";

macro_rules! script {
    ($name:ident, $flags:expr, $($file:literal)+) => {
        pub static $name: LazyLock<Script> =
            LazyLock::new(|| Script::new($flags, concat!($(include_str!($file)),+)));
    };
}

script!(REQUIREMENTS, "no-writes", "primary.lua" "requirements.lua");
script!(IDENTIFY, "no-writes", "primary.lua" "identify.lua");
script!(CLAIM, "", "primary.lua" "entry.lua" "claim.lua");
script!(INSPECT, "no-writes", "primary.lua" "entry.lua" "inspect.lua");
script!(EXTEND, WHEN_FULL, "primary.lua" "entry.lua" "extend.lua");
script!(SETTLE, "", "fill.lua" "primary.lua" "entry.lua" "settle.lua");
script!(RENEW, WHEN_FULL, "primary.lua" "control.lua" "round.lua" "renew.lua");
script!(READ_LOG, WHEN_FULL, "primary.lua" "control.lua" "read_log.lua");
script!(CONFIRMED, WHEN_FULL, "primary.lua" "control.lua" "confirmed.lua");
script!(LEAVE, WHEN_FULL, "primary.lua" "control.lua" "round.lua" "leave.lua");
script!(APPEND, WHEN_FULL, "primary.lua" "control.lua" "round.lua" "append.lua");
script!(REPORT, WHEN_FULL, "report.lua" "primary.lua" "control.lua" "round.lua" "last_report.lua");
script!(NODES, WHEN_FULL, "primary.lua" "control.lua" "round.lua" "nodes.lua");
script!(PERMITS, WHEN_FULL, "primary.lua" "control.lua" "permits.lua");

impl Script {
    fn new(flags: &str, body: &str) -> Self {
        let constants = [
            ("FORMAT", u128::from(FORMAT)),
            ("BARE_LEASE", super::layout::BARE_LEASE as u128),
            ("SLOTS", SLOTS as u128),
            ("LOG_RECORDS", LOG_RECORDS.into()),
            ("LOG_BYTES", LOG_BYTES as u128),
            ("MARK_BYTES", MARK_BYTES as u128),
            ("MARK_CHUNK_BYTES", MARK_CHUNK_BYTES as u128),
            ("PAGE_BYTES", PAGE_BYTES as u128),
            ("CATALOG_SIZE", CATALOG_SIZE.into()),
            ("CATALOG_AGE", CATALOG_AGE.as_micros()),
            ("GRACE_MS", GRACE.as_millis()),
            ("FAILURE_LIFE_MS", FAILURE_LIFE.as_millis()),
            ("WAITERS_LIFE_MS", WAITERS_LIFE.as_millis()),
            ("PLACE_IN_LINE", PLACE_IN_LINE.as_micros()),
            ("RECALL_WAIT", RECALL_WAIT.as_micros()),
        ];
        let constants = constants.map(|(name, value)| format!("local {name} = {value}\n")).concat();
        let source = format!("#!lua flags={flags}\n{constants}{body}");
        Self { hash: sha1_smol::Sha1::from(&source).hexdigest(), source }
    }
}
