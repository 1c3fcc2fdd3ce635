use std::process::Command;

use testkit::{Certificates, Process, Redis};

fn redis_cli(url: &str, words: &[&str]) -> String {
    let mut command = Command::new("redis-cli");
    let client = Process::spawn(
        command.arg("--cacert").arg(Certificates::shared().ca()).args(["-u", url]).args(words),
    );
    client.wait();
    client.stdout().trim().to_owned()
}

#[test]
fn a_restart_rolls_back_to_the_last_save() {
    let redis = Redis::start();
    redis.command(&["SET", "key", "saved"]);
    redis.save();
    redis.command(&["SET", "key", "lost"]);
    redis.restart();
    assert_eq!(redis.command(&["MGET", "key", "absent"]), "saved\n");
}

#[test]
fn a_tls_port_speaks_only_tls() {
    let redis = Redis::with_tls();
    assert_eq!(redis_cli(&redis.url(), &["PING"]), "PONG");
    assert_ne!(redis_cli(&redis.url().replace("rediss", "redis"), &["PING"]), "PONG");
}

#[test]
fn an_acl_binds_the_url_and_not_the_test() {
    let redis = Redis::with_acl("~* +get");
    assert_eq!(redis.command(&["SET", "key", "value"]), "OK");
    assert_eq!(redis_cli(&redis.url(), &["GET", "key"]), "value");
    assert!(redis_cli(&redis.url(), &["DEL", "key"]).starts_with("NOPERM"));
    assert!(
        redis_cli(&format!("redis://127.0.0.1:{}", redis.port()), &["GET", "key"])
            .starts_with("NOAUTH")
    );
}
