//! A first-in, first-out queue in small chunks, so that it grows and shrinks without copying, and
//! keeps little memory spare.

use std::collections::VecDeque;

const CHUNK_LEN: usize = 512;

pub struct ChunkedQueue<T> {
    /// No chunk is empty.
    chunks: VecDeque<VecDeque<T>>,
    len: usize,
}

impl<T> Default for ChunkedQueue<T> {
    fn default() -> Self {
        Self { chunks: VecDeque::new(), len: 0 }
    }
}

impl<T> ChunkedQueue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, item: T) {
        if self.chunks.back().is_none_or(|chunk| chunk.len() == CHUNK_LEN) {
            self.chunks.push_back(VecDeque::with_capacity(CHUNK_LEN));
        }
        self.chunks.back_mut().expect("there is a chunk with room").push_back(item);
        self.len += 1;
    }

    pub fn pop(&mut self) -> Option<T> {
        let item = self.chunks.front_mut()?.pop_front();
        self.chunks.pop_front_if(|chunk| chunk.is_empty());
        self.len -= 1;
        item
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        let items = std::mem::take(self).chunks.into_iter().flatten();
        items.filter(keep).for_each(|item| self.push(item));
    }
}
