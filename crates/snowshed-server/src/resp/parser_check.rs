//! What must hold of the parser on any bytes. The fuzzer compiles this file too.

use super::parser::{Malformed, Parser};

type Commands = Vec<Vec<Vec<u8>>>;

/// The commands in `bytes` when they arrive `step` at a time, and the error that ends them.
fn read(bytes: &[u8], step: usize) -> (Commands, Option<Malformed>) {
    let (mut parser, mut input, mut commands) = (Parser::default(), Vec::new(), Vec::new());
    for chunk in bytes.chunks(step) {
        input.extend_from_slice(chunk);
        loop {
            match parser.parse(&mut input, 1 << 20) {
                Ok(None) => break,
                Ok(Some(size)) => {
                    assert!(size > 0);
                    commands.push(parser.args(&input[..size]).map(<[u8]>::to_vec).collect());
                    input.drain(..size);
                }
                Err(error) => return (commands, Some(error)),
            }
        }
    }
    (commands, None)
}

fn encode(commands: &Commands) -> Vec<u8> {
    let mut bytes = Vec::new();
    for command in commands {
        bytes.extend(format!("*{}\r\n", command.len()).bytes());
        for arg in command {
            bytes.extend([format!("${}\r\n", arg.len()).as_bytes(), arg, b"\r\n"].concat());
        }
    }
    bytes
}

/// The outcome doesn't depend on how `bytes` are cut up, and their commands survive a round trip.
pub fn check(bytes: &[u8]) -> usize {
    let whole = read(bytes, usize::MAX);
    for step in [1, 7] {
        assert_eq!(read(bytes, step), whole, "{} by {step}", bytes.escape_ascii());
    }
    assert_eq!(read(&encode(&whole.0), 5), (whole.0.clone(), None));
    whole.0.len()
}

#[test]
fn damaged_commands_parse_the_same_however_they_are_cut_up() {
    let sample =
        b"*2\r\n$3\r\nGET\r\n$4\r\na:\r\n\r\nECHO \"a\\x41\\n\" 'b\\''\r\n\r\n*0\r\nPING\n";
    let (mut random, mut commands) = (fastrand::Rng::with_seed(1), 0);
    for _ in 0..5000 {
        let mut bytes = sample.to_vec();
        for _ in 0..random.usize(0..4) {
            let (at, byte) = (random.usize(..bytes.len()), sample[random.usize(..sample.len())]);
            match random.u8(..4) {
                0 => bytes[at] = random.u8(..),
                1 => bytes[at] = byte,
                2 => bytes.insert(at, byte),
                _ => drop(bytes.remove(at)),
            }
        }
        commands += check(&bytes);
    }
    assert!(commands > 10_000, "only {commands} commands survived the damage");
}

#[test]
fn inline_commands_are_unquoted_as_redis_does() {
    let (commands, error) = read(b" a\t\"b c\\x41\\n\\\"\" 'd\\'\\n' \"\"\r\n\"open\n", 3);
    assert_eq!(commands, [[&b"a"[..], b"b cA\n\"", b"d'\\n", b""]]);
    assert_eq!(error, Some(Malformed::Quotes));
}
