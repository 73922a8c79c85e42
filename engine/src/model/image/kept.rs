//! Decoded frames, by their content. So a frame needs no removing when its step goes.
//!
//! Draws have no locality, so a new frame is worth no more than an old one, and shuffled rounds
//! would find none if each pushed another out. One gives way only after long disuse.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::rendering::Rendering;

/// A frame is disused after so many lookups of others, for each one that is kept.
const LOOKUPS_TO_DISUSE: u64 = 8;
const ENTRY_BYTES: usize = 256;

#[derive(Clone, Copy, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub(super) struct FrameKey {
    /// Of its file or its packet group.
    pub hash: [u8; 16],
    pub rendering: Rendering,
    /// Two fields may want other channels of one file.
    pub bytes: usize,
    pub position: u32,
}

#[derive(Default)]
pub struct KeptFrames {
    frames: Mutex<Frames>,
    bytes: AtomicUsize,
}

#[derive(Default)]
struct Frames {
    /// Each with the time of its last use.
    pixels: HashMap<FrameKey, (Arc<[u8]>, u64)>,
    /// The order in which they are looked at for disuse.
    turns: VecDeque<FrameKey>,
    lookups: u64,
}

impl KeptFrames {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    pub(super) fn get(&self, key: &FrameKey) -> Option<Arc<[u8]>> {
        let Frames { pixels, lookups, .. } = &mut *self.frames.lock();
        *lookups += 1;
        let (frame, last_use) = pixels.get_mut(key)?;
        *last_use = *lookups;
        Some(frame.clone())
    }

    /// Whether this frame is missing, and fits within `room` as things are.
    pub(super) fn would_keep(&self, key: &FrameKey, room: usize) -> bool {
        self.bytes() + key.bytes + ENTRY_BYTES <= room
            && !self.frames.lock().pixels.contains_key(key)
    }

    /// Drops the next in turn if it is disused, and as many as are over `room`.
    pub(super) fn make_way(&self, key: &FrameKey, room: usize) {
        let Frames { pixels, turns, lookups } = &mut *self.frames.lock();
        while self.bytes() + key.bytes + ENTRY_BYTES > room
            && let Some(next) = turns.pop_front()
        {
            let unused = pixels.get(&next).map_or(0, |(_, last_use)| *lookups - last_use);
            if self.bytes() <= room && unused <= LOOKUPS_TO_DISUSE * pixels.len() as u64 {
                return turns.push_back(next);
            }
            pixels.remove(&next);
            self.bytes.fetch_sub(next.bytes + ENTRY_BYTES, Relaxed);
        }
    }

    pub(super) fn keep(&self, key: FrameKey, frame: Arc<[u8]>) {
        let Frames { pixels, turns, lookups } = &mut *self.frames.lock();
        if pixels.insert(key, (frame, *lookups)).is_none() {
            turns.push_back(key);
            self.bytes.fetch_add(key.bytes + ENTRY_BYTES, Relaxed);
        }
    }

    pub fn clear(&self) {
        let mut frames = self.frames.lock();
        *frames = Frames::default();
        self.bytes.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many of the frames were there.
    fn read(kept: &KeptFrames, positions: std::ops::Range<u32>) -> usize {
        const ROOM: usize = 10 * (100 + ENTRY_BYTES);
        let is_there = |&position: &u32| {
            let key =
                FrameKey { hash: [0; 16], rendering: Rendering::AS_STORED, bytes: 100, position };
            let is_there = kept.get(&key).is_some();
            if !is_there {
                kept.make_way(&key, ROOM);
            }
            if kept.would_keep(&key, ROOM) {
                kept.keep(key, [0; 100].into());
            }
            assert!(kept.bytes() <= ROOM);
            is_there
        };
        positions.filter(is_there).count()
    }

    #[test]
    fn rounds_over_more_than_fits_find_all_that_does_and_disused_frames_give_way() {
        let kept = KeptFrames::default();
        assert_eq!([0; 3].map(|_| read(&kept, 0..30)), [0, 10, 10]);
        assert_eq!([0; 12].map(|_| read(&kept, 100..110))[11], 10);
    }
}
