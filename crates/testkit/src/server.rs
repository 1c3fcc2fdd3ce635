//! What all servers share: a port, a folder, and a process that can be stopped and started again.

use std::path::PathBuf;
use std::process::Command;

use parking_lot::{Mutex, MutexGuard};

use crate::folder::Folder;
use crate::port::Port;
use crate::process::{Process, Signal};

pub(crate) struct Server {
    process: Mutex<Process>,
    command: Mutex<Command>,
    last_signal: Signal,
    pub folder: Folder,
    pub port: Port,
}

impl Server {
    pub fn spawn(mut command: Command, last_signal: Signal, folder: Folder, port: Port) -> Self {
        let process = Process::ended_by(last_signal, command.current_dir(folder.path()));
        Self {
            process: Mutex::new(process),
            command: Mutex::new(command),
            last_signal,
            folder,
            port,
        }
    }

    pub fn process(&self) -> MutexGuard<'_, Process> {
        self.process.lock()
    }

    pub fn respawn(&self) {
        let mut process = self.process();
        process.kill();
        *process = Process::ended_by(self.last_signal, &mut self.command.lock());
    }

    /// Asks the server to shut down cleanly, and waits until it has.
    pub fn stop(&self, signal: Signal) {
        let process = self.process();
        process.signal(signal);
        process.wait();
    }
}

/// Finds a program on the `PATH`, or where Debian keeps servers: outside an ordinary user's `PATH`.
pub(crate) fn program(name: &str) -> PathBuf {
    let postgres = std::fs::read_dir("/usr/lib/postgresql").into_iter().flatten().flatten();
    let newest_postgres = postgres.map(|version| version.path().join("bin")).max();
    let path = std::env::var_os("PATH").unwrap_or_default();
    let chosen = std::env::var_os("SNOWSHED_TEST_POSTGRES").map(PathBuf::from);
    let folders = chosen
        .or(newest_postgres)
        .into_iter()
        .chain(std::env::split_paths(&path))
        .chain(["/usr/sbin".into()]);
    folders
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
        .unwrap_or_else(|| name.into())
}
