//! The Lua scripts, each put together from the preludes that it needs and the store's constants.

use std::sync::LazyLock;

use crate::store::*;

pub struct Script {
    pub source: String,
    pub hash: String,
}

/// Lets a script write when Redis is full. What these scripts add is small and bounded.
const WHEN_FULL: &str = "allow-oom";

const ENTRY: &str = include_str!("entry.lua");
const CONTROL: &str = include_str!("control.lua");

macro_rules! script {
    ($name:ident, $flags:expr, $prelude:expr, $file:literal) => {
        pub static $name: LazyLock<Script> =
            LazyLock::new(|| Script::new($flags, $prelude, include_str!($file)));
    };
}

script!(IDENTIFY, "no-writes", "", "identify.lua");
script!(CLAIM, "", ENTRY, "claim.lua");
script!(EXTEND, WHEN_FULL, ENTRY, "extend.lua");
script!(SETTLE, "", ENTRY, "settle.lua");
script!(RENEW, WHEN_FULL, CONTROL, "renew.lua");
script!(LEAVE, WHEN_FULL, CONTROL, "leave.lua");
script!(APPEND, WHEN_FULL, CONTROL, "append.lua");
script!(PERMITS, WHEN_FULL, CONTROL, "permits.lua");

impl Script {
    fn new(flags: &str, prelude: &str, body: &str) -> Self {
        let constants = [
            ("FORMAT", u128::from(FORMAT)),
            ("SLOTS", SLOTS as u128),
            ("LOG_RECORDS", LOG_RECORDS.into()),
            ("LOG_BYTES", LOG_BYTES as u128),
            ("PAGE_BYTES", PAGE_BYTES as u128),
            ("GRACE_MS", GRACE.as_millis()),
            ("WAITERS_LIFE_MS", WAITERS_LIFE.as_millis()),
            ("PLACE_IN_LINE", PLACE_IN_LINE.as_micros()),
        ];
        let constants = constants.map(|(name, value)| format!("local {name} = {value}\n")).concat();
        let primary = include_str!("primary.lua");
        let source = format!("#!lua flags={flags}\n{constants}{primary}{prelude}{body}");
        Self { hash: sha1_smol::Sha1::from(&source).hexdigest(), source }
    }
}
