//! The faults that can strike however Redis is deployed.

use std::time::Duration;

use testkit::{Redis, eventually};

use super::traffic::{EVERY_NODE, NO_NODE, Traffic};
use super::{OTHERS, VICTIM, VICTIM_ONLY};
use crate::while_repeating;

pub fn suffer_all(traffic: &Traffic, primaries: &[&Redis]) {
    lose_a_node(traffic);
    flush(traffic, primaries);
    fill_up(traffic, primaries);
    fall_silent(traffic, primaries);
    restart(traffic, primaries);
}

fn on_each(primaries: &[&Redis], command: &str) {
    let words: Vec<_> = command.split(' ').collect();
    primaries.iter().for_each(|primary| drop(primary.command(&words)));
}

fn lose_a_node(traffic: &Traffic) {
    let victim = &traffic.nodes[VICTIM];
    traffic.withstand("SIGSTOP of a node", VICTIM_ONLY, || {
        victim.process().pause();
        traffic.change_quiet_keys();
        traffic.keep_working(OTHERS);
        // It wakes up with old values in memory and a request for them in its socket.
        traffic.read_quiet_keys(VICTIM, || victim.process().resume());
    });
    traffic.withstand("SIGKILL of a node", VICTIM_ONLY, || {
        victim.process().kill();
        traffic.change_quiet_keys();
        traffic.keep_working(OTHERS);
        victim.restart();
    });
}

fn flush(traffic: &Traffic, primaries: &[&Redis]) {
    traffic.withstand("FLUSHALL", NO_NODE, || {
        on_each(primaries, "FLUSHALL");
        traffic.change_quiet_keys();
    });
    traffic.withstand("SCRIPT FLUSH", NO_NODE, || {
        let flush = || on_each(primaries, "SCRIPT FLUSH");
        while_repeating(Duration::from_millis(100), [flush], || {
            traffic.change_quiet_keys();
            traffic.keep_working(EVERY_NODE);
        });
    });
}

fn fill_up(traffic: &Traffic, primaries: &[&Redis]) {
    traffic.withstand("full under noeviction", NO_NODE, || {
        on_each(primaries, "CONFIG SET maxmemory-policy noeviction maxmemory 1");
        traffic.change_quiet_keys();
        traffic.keep_working(EVERY_NODE);
        eventually("Redis has refused a write", || {
            primaries.iter().any(|primary| primary.info("errorstat_OOM").is_some())
        });
        on_each(primaries, "CONFIG SET maxmemory 0");
    });
    traffic.withstand("full under allkeys-lru", NO_NODE, || {
        let count = |primary: &Redis, field| primary.info(field).unwrap().parse::<u64>().unwrap();
        let neighbours = primaries.iter().map(|&primary| {
            let limit = count(primary, "used_memory") + 2_000_000;
            on_each(
                &[primary],
                &format!("CONFIG SET maxmemory-policy allkeys-lru maxmemory {limit}"),
            );
            let mut fillers = (0..).map(|number| format!("filler:{number}"));
            // On a cluster, most names belong to another shard.
            move || {
                let store =
                    |key: &String| primary.query::<()>(&["SETRANGE", key, "200000", "x"]).is_ok();
                fillers.by_ref().take(10).find(store);
            }
        });
        while_repeating(Duration::from_millis(20), neighbours, || {
            eventually("Redis evicts", || {
                primaries.iter().all(|primary| count(primary, "evicted_keys") > 30)
            });
            // It fails if Redis keeps evicting the control key.
            traffic.try_to_change_quiet_keys();
            EVERY_NODE.for_each(|node| traffic.read_quiet_keys(node, || ()));
            traffic.keep_answering(EVERY_NODE);
        });
        on_each(primaries, "CONFIG SET maxmemory 0");
    });
}

fn fall_silent(traffic: &Traffic, primaries: &[&Redis]) {
    traffic.withstand("Redis falls silent", EVERY_NODE, || {
        primaries.iter().for_each(|primary| primary.pause());
        eventually("every node is detached", || {
            traffic.nodes.iter().all(|node| node.status()["attached"] == false)
        });
        traffic.keep_answering(EVERY_NODE);
        primaries.iter().for_each(|primary| primary.resume());
        traffic.change_quiet_keys();
    });
}

fn restart(traffic: &Traffic, primaries: &[&Redis]) {
    traffic.withstand("a restart", EVERY_NODE, || {
        primaries.iter().for_each(|primary| primary.restart());
        traffic.change_quiet_keys();
    });
    roll_back(traffic, "a restart from an older snapshot", primaries);
}

/// Brings back entries whose invalidation has been confirmed.
pub fn roll_back(traffic: &Traffic, fault: &str, primaries: &[&Redis]) {
    traffic.withstand(fault, EVERY_NODE, || {
        primaries.iter().for_each(|primary| primary.save());
        traffic.change_quiet_keys();
        traffic.keep_working(EVERY_NODE);
        primaries.iter().for_each(|primary| primary.restart());
    });
}
