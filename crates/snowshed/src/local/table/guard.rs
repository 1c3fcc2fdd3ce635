//! Knows which threads are reading tables, so that a writer can tell when all those who could have
//! seen an item have finished. A reader writes only to a word of its own.

use std::cell::Cell;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};

use super::super::sync::{self, AtomicU64, StaticMutex};

/// One thread's record, on cache lines of its own.
#[repr(align(128))]
struct Reader {
    /// A [`ReaderState`]. Only its thread writes to it.
    state: AtomicU64,
    number: usize,
    /// 1 while a thread has it. A thread that ends takes no lock, which a `fork` could catch it holding.
    owners: AtomicU64,
}

/// The low half counts a thread's guards. The high half counts its finished reads: the times that it
/// dropped its last guard. The halves would meet only if one thread leaked 2³² guards.
#[derive(Clone, Copy)]
struct ReaderState(u64);

impl ReaderState {
    const ONE_GUARD: u64 = 1;
    const ONE_FINISHED_READ: u64 = 1 << 32;

    #[inline(always)]
    fn is_reading(self) -> bool {
        !self.0.is_multiple_of(Self::ONE_FINISHED_READ)
    }

    fn finished_reads(self) -> u64 {
        self.0 / Self::ONE_FINISHED_READ
    }

    #[inline(always)]
    fn after_dropping_a_guard(self) -> Self {
        let state = Self(self.0 - Self::ONE_GUARD);
        let finished = if state.is_reading() { 0 } else { Self::ONE_FINISHED_READ };
        Self(state.0.wrapping_add(finished))
    }
}

/// Records are never freed, so there are as many as there have ever been reading threads at once.
static READERS: StaticMutex<Vec<&'static Reader>> = StaticMutex::new(Vec::new());

sync::thread_local! {
    /// This has no destructor, which makes it quicker to reach. `ON_EXIT` has one in its place.
    static THIS_THREAD: Cell<Option<&'static Reader>> = const { Cell::new(None) };
    static ON_EXIT: ReleaseOnExit = const { ReleaseOnExit(Cell::new(None)) };
}

/// Lets a later thread have this thread's record.
struct ReleaseOnExit(Cell<Option<&'static Reader>>);

impl Drop for ReleaseOnExit {
    fn drop(&mut self) {
        // A guard in another thread-local may still be alive, and two threads must not share a record.
        if let Some(reader) = self.0.get()
            && !ReaderState(reader.state.load(Relaxed)).is_reading()
        {
            let _ = THIS_THREAD.try_with(Cell::take);
            reader.owners.store(0, Release);
        }
    }
}

#[cold]
fn register_this_thread() -> &'static Reader {
    let mut all = READERS.lock();
    let unused = all.iter().copied().find(|reader| reader.owners.load(Acquire) == 0);
    let reader = unused.unwrap_or_else(|| {
        let (state, owners) = (AtomicU64::new(0), AtomicU64::new(0));
        let reader = &*Box::leak(Box::new(Reader { state, number: all.len(), owners }));
        all.push(reader);
        reader
    });
    reader.owners.store(1, Relaxed);
    THIS_THREAD.with(|own| own.set(Some(reader)));
    // This fails if the thread is already ending. It then keeps the record for good.
    let _ = ON_EXIT.try_with(|on_exit| on_exit.0.set(Some(reader)));
    reader
}

/// While this lives, nothing that its thread finds in a table is freed. It can't leave that thread.
pub struct ReadGuard {
    reader: &'static Reader,
    not_send: PhantomData<*const ()>,
}

impl ReadGuard {
    #[inline(always)]
    pub fn new() -> Self {
        let reader = THIS_THREAD.with(Cell::get).unwrap_or_else(register_this_thread);
        // This, `GracePeriod::begin`, and the slots' loads and swaps are all `SeqCst`. So either the
        // grace period sees this guard, or this thread sees every swap that came before the period.
        reader.state.fetch_add(ReaderState::ONE_GUARD, SeqCst);
        Self { reader, not_send: PhantomData }
    }

    /// A small number that no other living thread has.
    #[inline(always)]
    pub fn thread(&self) -> usize {
        self.reader.number
    }
}

impl Drop for ReadGuard {
    #[inline(always)]
    fn drop(&mut self) {
        let state = ReaderState(self.reader.state.load(Relaxed));
        // `Release`, so that this thread's reads come before any freeing that this allows.
        self.reader.state.store(state.after_dropping_a_guard().0, Release);
    }
}

/// Lasts until every guard that was alive at its beginning has been dropped.
pub struct GracePeriod {
    /// The threads that were reading then.
    readers: Vec<(&'static Reader, ReaderState)>,
}

impl GracePeriod {
    pub fn begin() -> Self {
        let readers = READERS.lock();
        let states = readers.iter().map(|&reader| (reader, state_of(reader)));
        Self { readers: states.filter(|(_, state)| state.is_reading()).collect() }
    }

    pub fn is_over(&self) -> bool {
        self.readers
            .iter()
            .all(|(reader, then)| state_of(reader).finished_reads() != then.finished_reads())
    }
}

fn state_of(reader: &Reader) -> ReaderState {
    ReaderState(reader.state.load(SeqCst))
}
