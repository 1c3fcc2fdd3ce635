//! Child processes that never outlive the test process.

use std::io::Write;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use parking_lot::Mutex;
use rustix::process::{Pid, kill_process};

pub use rustix::process::Signal;

use crate::folder::Folder;
use crate::wait::comes_true;

/// A shell that runs a script once it is dropped or this process ends: either closes the pipe that it reads.
/// It leads a process group of its own, so a Ctrl-C aimed at the tests doesn't reach it.
pub(crate) struct Undertaker(Child);

impl Undertaker {
    pub fn new(script: &str, argument: impl AsRef<std::ffi::OsStr>) -> Self {
        let mut shell = Command::new("sh");
        shell
            .arg("-c")
            .arg(format!("trap '' HUP QUIT; read -r _; {script}"))
            .arg("sh")
            .arg(argument);
        shell.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).process_group(0);
        Self(start(&mut shell))
    }
}

impl Drop for Undertaker {
    fn drop(&mut self) {
        let _ = self.0.wait(); // closes the pipe first
    }
}

/// A child that is killed, with its own children, on drop. Its output is kept, and printed if the test fails.
pub struct Process {
    program: String,
    child: Mutex<Child>,
    last_signal: Signal,
    _undertaker: Undertaker,
    logs: Folder,
}

impl Process {
    /// Starts `command` with no input, keeping its standard output and error.
    pub fn spawn(command: &mut Command) -> Self {
        Self::ended_by(Signal::KILL, command)
    }

    pub(crate) fn ended_by(last_signal: Signal, command: &mut Command) -> Self {
        let undertaker =
            Undertaker::new(r#"kill -"$1" 0; kill -CONT 0"#, last_signal.as_raw().to_string());
        let logs = Folder::new();
        let log = |name| std::fs::File::create(logs.path().join(name)).expect("create a log");
        command.stdin(Stdio::null()).stdout(log("stdout")).stderr(log("stderr"));
        let child = start(command.process_group(undertaker.0.id().cast_signed()));
        let program = command.get_program().display().to_string();
        Self { program, child: Mutex::new(child), last_signal, _undertaker: undertaker, logs }
    }

    /// The process id.
    pub fn id(&self) -> u32 {
        self.child.lock().id()
    }

    /// Sends a signal, unless the process has already ended.
    pub fn signal(&self, signal: Signal) {
        let mut child = self.child.lock();
        if let Ok(None) = child.try_wait() {
            kill_process(Pid::from_child(&child), signal).expect("signal a child");
        }
    }

    /// Freezes the process with SIGSTOP.
    pub fn pause(&self) {
        self.signal(Signal::STOP);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.signal(Signal::CONT);
    }

    /// Ends the process abruptly, and waits until it is gone.
    pub fn kill(&self) {
        self.signal(self.last_signal);
        self.resume();
        self.child.lock().wait().expect("wait for a child");
    }

    /// How the process ended, or `None` while it runs.
    pub fn status(&self) -> Option<ExitStatus> {
        self.child.lock().try_wait().expect("poll a child")
    }

    /// Waits for the process to end by itself.
    #[track_caller]
    pub fn wait(&self) -> ExitStatus {
        comes_true(|| self.status().is_some());
        let Some(status) = self.status() else { panic!("{} did not exit", self.program) };
        status
    }

    /// Waits until `condition` holds, failing at once if the process ends first.
    #[track_caller]
    pub fn wait_until(&self, what: &str, mut condition: impl FnMut() -> bool) {
        let held = comes_true(|| {
            let status = self.status();
            let holds = condition();
            assert!(holds || status.is_none(), "{} ended before {what}: {status:?}", self.program);
            holds
        });
        assert!(held, "gave up on {}, waiting until {what}", self.program);
    }

    /// Waits until the process has printed `text`.
    #[track_caller]
    pub fn wait_for_output(&self, text: &str) {
        self.wait_until(&format!("it printed {text:?}"), || self.output().contains(text));
    }

    /// Its standard output so far.
    pub fn stdout(&self) -> String {
        self.log("stdout")
    }

    /// Its standard error so far.
    pub fn stderr(&self) -> String {
        self.log("stderr")
    }

    /// Its standard output, then its standard error.
    pub fn output(&self) -> String {
        self.stdout() + &self.stderr()
    }

    fn log(&self, name: &str) -> String {
        String::from_utf8_lossy(&std::fs::read(self.logs.path().join(name)).expect("read a log"))
            .into_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let output = self.output();
            let lines: Vec<_> = output.lines().collect();
            let tail = lines[lines.len().saturating_sub(40)..].join("\n");
            eprintln!("--- last output of {} ({})\n{tail}", self.program, self.id());
        }
    }
}

/// Runs a short command on `input`, and gives its output, or its errors if it fails.
pub(crate) fn try_run(command: &mut Command, input: &str) -> Result<String, String> {
    let mut child =
        start(command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()));
    let mut stdin = child.stdin.take().expect("piped");
    let output = std::thread::scope(|scope| {
        scope.spawn(move || stdin.write_all(input.as_bytes()));
        child.wait_with_output().expect("wait for a child")
    });
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

pub(crate) fn run(command: &mut Command) -> String {
    try_run(command, "").unwrap_or_else(|errors| panic!("{command:?} failed: {errors}"))
}

fn start(command: &mut Command) -> Child {
    command.spawn().unwrap_or_else(|error| {
        panic!(
            "can't start {}: {error}. scripts/setup installs what the tests need",
            command.get_program().display()
        )
    })
}
