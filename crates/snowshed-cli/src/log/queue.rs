//! A bounded queue of lines, which one thread writes out. A line that finds it full is lost and counted.

use std::io::{self, Write};
use std::mem::take;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

const MAX_QUEUED_BYTES: usize = 1 << 20;

#[derive(Default)]
pub struct LineQueue {
    state: Mutex<QueueState>,
    changed: Condvar,
}

#[derive(Default)]
struct QueueState {
    lines: Vec<u8>,
    is_writing: bool,
    lost: u64,
}

impl LineQueue {
    pub fn start(output: impl Write + Send + 'static) -> io::Result<Arc<Self>> {
        let queue = Arc::new(Self::default());
        let writer = queue.clone();
        std::thread::Builder::new().name("log".into()).spawn(move || writer.write_to(output))?;
        Ok(queue)
    }

    pub fn push(&self, line: &[u8]) {
        let mut state = self.state.lock();
        if state.lines.len() + line.len() > MAX_QUEUED_BYTES {
            state.lost += 1;
            return;
        }
        state.lines.extend_from_slice(line);
        self.changed.notify_all();
    }

    /// How many lines have been lost since the last call. It is zero until there is room to say so.
    pub fn take_lost(&self) -> u64 {
        let mut state = self.state.lock();
        if state.lines.len() > MAX_QUEUED_BYTES / 2 { 0 } else { take(&mut state.lost) }
    }

    /// Adds `text` even to a full queue, and waits until all is written.
    pub fn finish(&self, text: &str, timeout: Duration) {
        let mut state = self.state.lock();
        state.lines.extend_from_slice(text.as_bytes());
        self.changed.notify_all();
        let is_busy = |state: &mut QueueState| state.is_writing || !state.lines.is_empty();
        self.changed.wait_while_for(&mut state, is_busy, timeout);
    }

    fn write_to(&self, mut output: impl Write) {
        loop {
            let mut state = self.state.lock();
            state.is_writing = false;
            self.changed.notify_all();
            self.changed.wait_while(&mut state, |state| state.lines.is_empty());
            state.is_writing = true;
            let lines = take(&mut state.lines);
            drop(state);
            // One write for each line, so that processes which share a pipe don't cut each other's.
            for line in lines.split_inclusive(|&byte| byte == b'\n') {
                // A log that can't be written has nowhere to say so.
                let _ = output.write_all(line);
            }
        }
    }
}

/// The formatter writes each line in one call.
impl Write for &LineQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
#[test]
fn lines_that_find_the_queue_full_are_counted_and_the_rest_are_written() {
    let (mut reader, writer) = io::pipe().unwrap();
    let (queue, line) = (LineQueue::start(writer).unwrap(), "x".repeat(1023) + "\n");
    (0..10_000).for_each(|_| queue.push(line.as_bytes()));
    let lost = queue.state.lock().lost as usize;
    assert!(lost > 7000, "{lost}");
    io::Read::read_exact(&mut reader, &mut vec![0; (10_000 - lost) * line.len()]).unwrap();
    assert_eq!(queue.take_lost() as usize, lost);
}
