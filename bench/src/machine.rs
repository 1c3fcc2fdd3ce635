//! Cores, CPU time and memory, as Linux reports them.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use testkit::Redis;
use tokio::runtime::{Builder, Runtime};

/// The first and last cores that this process could use when it began.
static CORES: LazyLock<[usize; 2]> = LazyLock::new(|| {
    let allowed = sched_getaffinity(None).expect("read this thread's cores");
    let cores: Vec<_> = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect();
    [cores[0], cores[cores.len() - 1]]
});

#[derive(Clone, Copy)]
pub enum Core {
    Client,
    Server,
    Both,
}

impl Core {
    /// Moves this thread. The threads and processes that it starts stay there.
    pub fn enter(self) {
        let cores = match self {
            Self::Client => &CORES[..1],
            Self::Server => &CORES[1..],
            Self::Both => &CORES[..],
        };
        let mut set = CpuSet::new();
        cores.iter().for_each(|&core| set.set(core));
        sched_setaffinity(None, &set).expect("move to a core");
    }

    /// Starts something there, and comes back to the client's core.
    pub fn start<T>(self, start: impl FnOnce() -> T) -> T {
        self.enter();
        let started = start();
        Self::Client.enter();
        started
    }
}

pub fn runtime() -> Runtime {
    Builder::new_current_thread().enable_all().build().expect("start a runtime")
}

pub fn this_program() -> PathBuf {
    std::env::current_exe().expect("find this program")
}

pub fn output(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|error| panic!("can't run {command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?} failed: {errors}");
    output.stdout
}

#[derive(Clone, Copy)]
pub struct Pid(pub u32);

impl Pid {
    pub fn own() -> Self {
        Self(std::process::id())
    }

    pub fn of(redis: &Redis) -> Self {
        Self(redis.info("process_id").and_then(|id| id.parse().ok()).expect("Redis's process id"))
    }

    /// User and system time of the living threads of this process and of its children.
    pub fn cpu_seconds(self) -> f64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.0)).expect("list the threads");
        let nanoseconds = threads.flatten().filter_map(|thread| {
            let stat = fs::read_to_string(thread.path().join("schedstat")).ok()?;
            stat.split(' ').next()?.parse::<f64>().ok()
        });
        nanoseconds.sum::<f64>() / 1e9 + self.children().map(Self::cpu_seconds).sum::<f64>()
    }

    /// Resident memory, in bytes.
    pub fn rss(self) -> f64 {
        kibibytes(&format!("/proc/{}/status", self.0), "VmRSS")
    }

    pub fn peak_rss(self) -> f64 {
        kibibytes(&format!("/proc/{}/status", self.0), "VmHWM")
    }

    /// Forgets the peak so far, and gives the present size.
    pub fn reset_peak_rss(self) -> f64 {
        fs::write(format!("/proc/{}/clear_refs", self.0), "5").expect("reset the peak");
        self.rss()
    }

    fn children(self) -> impl Iterator<Item = Self> {
        fs::read_dir("/proc").expect("list processes").flatten().filter_map(move |process| {
            let id = process.file_name().to_str()?.parse().ok()?;
            let parent = field(&format!("/proc/{id}/status"), "PPid")?;
            (parent.parse() == Ok(self.0)).then_some(Self(id))
        })
    }
}

fn field(path: &str, name: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let mut fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim().to_owned())
}

fn kibibytes(path: &str, name: &str) -> f64 {
    let size = field(path, name).and_then(|size| size.strip_suffix(" kB")?.parse::<f64>().ok());
    size.unwrap_or_else(|| panic!("{path} has no {name}")) * 1024.0
}

/// The hardware and versions, and how busy the machine already is.
pub fn describe() -> String {
    let processor = field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let cores = std::thread::available_parallelism().expect("count the cores");
    let memory = kibibytes("/proc/meminfo", "MemTotal") / f64::from(1 << 30);
    let read = |path| fs::read_to_string(path).expect("read /proc");
    let (kernel, load) = (read("/proc/sys/kernel/osrelease"), read("/proc/loadavg"));
    let (kernel, load) = (kernel.trim(), load.split(' ').next().unwrap_or_default());
    let redis = Redis::start().info("redis_version").unwrap_or_default();
    format!(
        "{processor}, {cores} cores, {memory:.0} GiB; Linux {kernel}; Redis {redis}; load average {load} at the start."
    )
}
