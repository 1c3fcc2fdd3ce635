//! The table of commands.

use crate::batch::Action;

/// The Redis whose protocol clients may assume.
pub const REDIS_VERSION: &str = "7.0.0";

#[derive(Clone, Copy, PartialEq)]
pub enum Command {
    Get,
    Mget,
    Exists,
    Del,
    Purge,
    Claim,
    Fill,
    Absent,
    Fail,
    Sync,
    Cutover,
    Inspect,
    Admin(Action),
    Multi,
    Exec,
    Discard,
    Auth,
    Hello,
    Quit,
    Ping,
    Echo,
    Info,
    Select,
    Client,
    Commands,
    Config,
}

/// Each command's name and arity. As in Redis, the name counts, and `-n` means at least `n`.
pub const TABLE: &[(&str, isize, Command)] = &[
    ("get", 2, Command::Get),
    ("mget", -2, Command::Mget),
    ("exists", -2, Command::Exists),
    ("del", -2, Command::Del),
    ("unlink", -2, Command::Del),
    ("ping", -1, Command::Ping),
    ("multi", 1, Command::Multi),
    ("exec", 1, Command::Exec),
    ("discard", 1, Command::Discard),
    ("shed.claim", 2, Command::Claim),
    ("shed.fill", -3, Command::Fill),
    ("shed.absent", -2, Command::Absent),
    ("shed.fail", 3, Command::Fail),
    ("shed.purge", -2, Command::Purge),
    ("shed.sync", -1, Command::Sync),
    ("shed.cutover", 2, Command::Cutover),
    ("shed.inspect", 2, Command::Inspect),
    ("shed.warm", -2, Command::Admin(Action::Warm)),
    ("shed.pin", -2, Command::Admin(Action::Pin)),
    ("shed.unpin", -2, Command::Admin(Action::Unpin)),
    ("shed.remove", -2, Command::Admin(Action::Remove)),
    ("auth", -2, Command::Auth),
    ("hello", -1, Command::Hello),
    ("quit", -1, Command::Quit),
    ("echo", 2, Command::Echo),
    ("info", -1, Command::Info),
    ("select", 2, Command::Select),
    ("client", -2, Command::Client),
    ("command", -1, Command::Commands),
    ("config", -2, Command::Config),
];

/// What cache-aside code is likely to send.
const WRITES: &str = "set setex psetex setnx mset msetnx getset getex getdel append setrange \
    incr incrby incrbyfloat decr decrby expire pexpire expireat pexpireat persist rename \
    hset hsetnx hmset hdel hincrby lpush rpush lpop rpop sadd srem zadd zrem setbit json.set";

impl Command {
    /// The command that `name` and `arguments` more words make, or the error to reply with.
    pub fn find(name: &[u8], arguments: usize) -> Result<Self, String> {
        let is = |known: &str| name.eq_ignore_ascii_case(known.as_bytes());
        let words = arguments as isize + 1;
        match TABLE.iter().find(|(known, ..)| is(known)) {
            Some(&(_, arity, command)) if words == arity || (arity < 0 && words >= -arity) => {
                Ok(command)
            }
            Some((known, ..)) => Err(wrong_arity(known)),
            None if WRITES.split(' ').any(is) => Err(format!(
                "ERR '{}' is a write, and snowshed loads its values itself: \
                 write to the database, then DEL the key. To cache a value of your own, see SHED.CLAIM",
                shortened(name)
            )),
            None if is("flushall") || is("flushdb") => {
                Err("ERR write to the database, then DEL the key or SHED.CUTOVER its cache".into())
            }
            None => Err(format!("ERR unknown command '{}'", shortened(name))),
        }
    }

    /// The first and last argument that is a key, as `COMMAND` gives them.
    pub fn key_positions(self) -> (isize, isize) {
        match self {
            Self::Get | Self::Claim | Self::Inspect => (1, 1),
            Self::Mget | Self::Exists | Self::Del | Self::Admin(_) => (1, -1),
            _ => (0, 0),
        }
    }
}

pub fn wrong_arity(name: &str) -> String {
    format!("ERR wrong number of arguments for '{name}' command")
}

/// A client's word, cut to a length that suits an error.
pub fn shortened(word: &[u8]) -> String {
    String::from_utf8_lossy(&word[..word.len().min(64)]).into_owned()
}

/// A client's word, in the lower case in which options and subcommands are compared.
pub fn keyword(word: &[u8]) -> String {
    shortened(word).to_ascii_lowercase()
}

pub fn unknown_subcommand(command: &str, subcommand: &str) -> String {
    format!("ERR unknown subcommand or wrong number of arguments for '{command} {subcommand}'")
}
