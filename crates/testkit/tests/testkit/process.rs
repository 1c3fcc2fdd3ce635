use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use testkit::{PATIENCE, Postgres, Process, Redis, eventually};

const VICTIM: &str = "TESTKIT_VICTIM";

#[test]
fn servers_and_their_folders_go_when_the_test_process_is_killed() {
    if std::env::var_os(VICTIM).is_some() {
        let redis = Redis::start();
        let folder = redis.command(&["CONFIG", "GET", "dir"]).replace("dir\n", "");
        redis.pause();
        eprintln!("{} {} {folder} started", redis.port(), Postgres::shared().port());
        return std::thread::sleep(PATIENCE);
    }
    let this_test = std::thread::current().name().unwrap().to_owned();
    let mut command = Command::new(std::env::current_exe().unwrap());
    let victim =
        Process::spawn(command.args(["--exact", &this_test, "--nocapture"]).env(VICTIM, "1"));
    victim.wait_for_output("started");
    let report = victim.stderr();
    let words: Vec<_> = report.split(' ').collect();
    let listens = |port: &str| TcpStream::connect(format!("127.0.0.1:{port}")).is_ok();
    let remains = || [listens(words[0]), listens(words[1]), Path::new(words[2]).exists()];

    assert_eq!(remains(), [true; 3]);
    victim.kill();
    eventually("nothing remains", || remains() == [false; 3]);
}
