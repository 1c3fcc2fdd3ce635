//! `multiprocessing` ends a pool's idle workers with SIGTERM, which by default kills a process on the spot.
//! While that default stands, a handler first lets the process leave the fleet. Python can't see it, so a
//! framework installs its own just as it would have.

#![allow(unsafe_code)]

use std::io;
use std::os::fd::IntoRawFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicI32, Ordering::SeqCst};

use libc::{SIG_DFL, SIGTERM, c_int, sighandler_t};
use tokio::io::AsyncReadExt;

/// How long the process may take to leave before it dies anyway.
const GRACE_SECONDS: u32 = 1;

/// The socket by which the handler wakes this process's task, or -1.
static ALARM: AtomicI32 = AtomicI32::new(-1);

pub fn forget_parent() {
    ALARM.store(-1, SeqCst);
}

/// Runs `leave` between a SIGTERM and the death that it causes.
pub fn delay_for(leave: impl Future<Output = ()> + Send + 'static) -> io::Result<()> {
    let (alarm, heard) = UnixStream::pair()?;
    heard.set_nonblocking(true)?;
    let mut heard = tokio::net::UnixStream::from_std(heard)?;
    tokio::spawn(async move {
        if heard.read_u8().await.is_ok() {
            leave.await;
            die();
        }
    });
    ALARM.store(alarm.into_raw_fd(), SeqCst);
    // A container's first process ignores the signal by default.
    if present_handler() == SIG_DFL && std::process::id() != 1 {
        // SAFETY: The handler makes only calls that are safe in one.
        unsafe { libc::signal(SIGTERM, own_handler()) };
    }
    Ok(())
}

/// It keeps its thread, so that the program doesn't go on meanwhile.
extern "C" fn on_sigterm(_: c_int) {
    // Some handlers call the one that they replaced.
    if present_handler() != own_handler() {
        return;
    }
    // SAFETY: The buffer has one byte. A write to -1 fails.
    unsafe {
        if libc::write(ALARM.load(SeqCst), b"!".as_ptr().cast(), 1) == 1 {
            libc::sleep(GRACE_SECONDS);
        }
    }
    die();
}

fn own_handler() -> sighandler_t {
    on_sigterm as extern "C" fn(c_int) as sighandler_t
}

fn present_handler() -> sighandler_t {
    // SAFETY: Zeroes are a valid `sigaction`, and with no new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(SIGTERM, std::ptr::null(), &mut action);
        action.sa_sigaction
    }
}

fn die() {
    // SAFETY: Neither call touches memory.
    unsafe {
        libc::signal(SIGTERM, SIG_DFL);
        libc::raise(SIGTERM);
    }
}
