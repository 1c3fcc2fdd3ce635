//! Temporary folders that never outlive the test process.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::process::geteuid;

use crate::process::{Undertaker, run};

const NOBODY: u32 = 65_534;

/// A temporary folder, removed on drop or when the test process ends.
pub struct Folder {
    path: PathBuf,
    _undertaker: Undertaker,
}

impl Folder {
    /// Makes an empty folder.
    pub fn new() -> Self {
        let path =
            tempfile::Builder::new().prefix("snowshed-").tempdir().expect("create a folder").keep();
        // The second try is for a server that was still writing as it died.
        let undertaker = Undertaker::new(r#"rm -rf "$1" || { sleep 2; rm -rf "$1"; }"#, &path);
        Self { path, _undertaker: undertaker }
    }

    /// Where the folder is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file in the folder, and gives its path.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path.join(name);
        std::fs::write(&path, contents).expect("write a file");
        path
    }

    /// A copy of the folder that `prepare` fills. The original is kept beside the test binary, so `prepare` runs
    /// once for each `recipe`, which names all that the contents depend on.
    pub(crate) fn from_template(recipe: impl Hash, prepare: impl FnOnce(&Folder)) -> Self {
        let mut hasher = DefaultHasher::new();
        recipe.hash(&mut hasher);
        let binary = std::env::current_exe().expect("find the test binary");
        let template = binary.with_file_name(format!("testkit-template-{:x}", hasher.finish()));
        let lock = std::fs::File::create(template.with_extension("lock"))
            .expect("create the template's lock");
        lock.lock().expect("lock the template");
        let folder = Self::new();
        if template.exists() {
            drop(lock);
            copy(&template, folder.path());
        } else {
            prepare(&folder);
            let partial =
                tempfile::tempdir_in(binary.parent().expect("a folder")).expect("create a folder");
            copy(folder.path(), partial.path());
            std::fs::rename(partial.keep(), template).expect("keep the template");
        }
        folder
    }

    /// A command that runs in this folder, for a program that refuses to run as root. If we are root it runs as
    /// `nobody`, who is given the folder as it now stands.
    pub(crate) fn unprivileged(&self, program: impl AsRef<std::ffi::OsStr>) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.path);
        if geteuid().is_root() {
            run(Command::new("chown").arg("-R").arg(NOBODY.to_string()).arg(&self.path));
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }
}

impl Default for Folder {
    fn default() -> Self {
        Self::new()
    }
}

fn copy(from: &Path, to: &Path) {
    run(Command::new("cp").arg("-R").arg(from.join(".")).arg(to));
}
