//! A first-in, first-out queue in pieces, so that it grows and shrinks without copying or waste.

use std::collections::VecDeque;

const PIECE: usize = 512;

pub struct Queue<T> {
    /// None is empty.
    pieces: VecDeque<VecDeque<T>>,
    len: usize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { pieces: VecDeque::new(), len: 0 }
    }
}

impl<T> Queue<T> {
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn push(&mut self, item: T) {
        if self.pieces.back().is_none_or(|piece| piece.len() == PIECE) {
            self.pieces.push_back(VecDeque::with_capacity(PIECE));
        }
        self.pieces.back_mut().expect("there is a piece with room").push_back(item);
        self.len += 1;
    }

    pub fn pop(&mut self) -> Option<T> {
        let item = self.pieces.front_mut()?.pop_front();
        self.pieces.pop_front_if(|piece| piece.is_empty());
        self.len -= 1;
        item
    }

    pub fn retain(&mut self, keep: impl Fn(&T) -> bool) {
        let items = std::mem::take(self).pieces.into_iter().flatten();
        items.filter(keep).for_each(|item| self.push(item));
    }
}
