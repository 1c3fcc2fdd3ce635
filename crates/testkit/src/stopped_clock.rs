//! A wall clock for Redis that moves only when a test sets it. libfaketime can't do this, since it
//! hangs with Redis's allocator.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::process::Command;

use crate::Folder;
use crate::process::run;

/// The clock of [`Redis::on_clock`](crate::Redis::on_clock), which both `TIME` and keys' lives follow.
pub struct StoppedClock {
    file: File,
    folder: Folder,
}

impl StoppedClock {
    /// A clock that reads this many microseconds since 1970.
    pub fn at(micros: i64) -> Self {
        let folder = Folder::new();
        folder.write("clock.c", include_str!("stopped_clock.c"));
        let mut compile = Command::new("cc");
        run(compile
            .args(["-shared", "-fPIC", "-o", "clock.so", "clock.c"])
            .current_dir(folder.path()));
        let file = File::create(folder.path().join("time")).expect("create the clock's file");
        let clock = Self { file, folder };
        clock.set(micros);
        clock
    }

    /// Sets it, for all commands that are sent from now on.
    pub fn set(&self, micros: i64) {
        self.file.write_all_at(&micros.to_ne_bytes(), 0).expect("write the clock's file");
    }

    pub(crate) fn govern(&self, command: &mut Command) {
        let folder = self.folder.path();
        command
            .env("LD_PRELOAD", folder.join("clock.so"))
            .env("STOPPED_CLOCK", folder.join("time"));
    }
}
