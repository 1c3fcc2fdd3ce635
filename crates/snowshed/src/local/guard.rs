//! Knows which threads are reading the local tier, so that a writer can tell when all those who
//! could have seen something have finished. A reader writes only to a word of its own.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release, SeqCst};

use parking_lot::Mutex;

/// One in the high half of a reader's state.
const ENDED: u64 = 1 << 32;

#[repr(align(128))]
struct Reader {
    /// The low half counts the thread's guards, and the high half how often it dropped the last.
    state: AtomicU64,
    number: usize,
}

/// There are as many as there have ever been reading threads at once.
struct Readers {
    all: Vec<&'static Reader>,
    spare: Vec<&'static Reader>,
}

static READERS: Mutex<Readers> = Mutex::new(Readers { all: Vec::new(), spare: Vec::new() });

thread_local! {
    /// Has no destructor, which makes it quicker to reach.
    static OWN: Cell<Option<&'static Reader>> = const { Cell::new(None) };
    static HAND_BACK: HandBack = const { HandBack };
}

struct HandBack;

impl Drop for HandBack {
    fn drop(&mut self) {
        READERS.lock().spare.extend(OWN.take());
    }
}

#[cold]
fn enrol() -> &'static Reader {
    // A thread that reads while it is ending keeps its reader for good.
    let _ = HAND_BACK.try_with(|_| ());
    let Readers { all, spare } = &mut *READERS.lock();
    let reader = spare.pop().unwrap_or_else(|| {
        all.push(Box::leak(Box::new(Reader { state: AtomicU64::new(0), number: all.len() })));
        all[all.len() - 1]
    });
    OWN.set(Some(reader));
    reader
}

/// Marks its thread as reading. It is kept only on that thread's stack.
pub(crate) struct Guard(&'static Reader, PhantomData<*const ()>);

impl Guard {
    #[inline(always)]
    pub fn new() -> Self {
        let reader = OWN.get().unwrap_or_else(enrol);
        // In one order with the slots' loads and swaps: either `Grace::begin` sees this guard, or this
        // thread sees all that was swapped before it.
        reader.state.fetch_add(1, SeqCst);
        Self(reader, PhantomData)
    }

    /// A small number that no other living thread has.
    #[inline(always)]
    pub fn thread(&self) -> usize {
        self.0.number
    }
}

impl Drop for Guard {
    #[inline(always)]
    fn drop(&mut self) {
        let state = self.0.state.load(Relaxed) - 1;
        let ended = if state.is_multiple_of(ENDED) { ENDED } else { 0 };
        self.0.state.store(state.wrapping_add(ended), Release);
    }
}

/// The time until every guard that there was at its beginning has been dropped.
pub struct Grace(Vec<(&'static Reader, u64)>);

impl Grace {
    pub fn begin() -> Self {
        let readers = READERS.lock();
        let states = readers.all.iter().map(|&reader| (reader, reader.state.load(SeqCst)));
        Self(states.filter(|(_, state)| !state.is_multiple_of(ENDED)).collect())
    }

    pub fn is_over(&self) -> bool {
        self.0.iter().all(|(reader, then)| reader.state.load(SeqCst) / ENDED != then / ENDED)
    }
}

#[cfg(test)]
#[test]
fn a_grace_lasts_until_the_last_of_a_threads_guards_goes_and_ignores_later_ones() {
    let (first, second) = (Guard::new(), Guard::new());
    let mut grace = Grace::begin();
    grace.0.retain(|(reader, _)| reader.number == first.thread());
    drop(first);
    assert!(!grace.is_over());
    drop(second);
    let _later = Guard::new();
    assert!(grace.is_over());
}
