//! Any bytes give the same commands or error however they are cut up.
//!
//! The parser's files are compiled in directly, which spares the fuzzer a build of the whole server.

#![no_main]

#[allow(dead_code)]
#[path = "../../crates/snowshed-server/src/limits.rs"]
mod limits;
#[path = "../../crates/snowshed-server/src/resp/parser.rs"]
mod parser;
#[path = "../../crates/snowshed-server/src/resp/parser_check.rs"]
mod parser_check;

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    parser_check::check(data);
});
