//! Frames as differences from key frames, which is as fast to read as a plain copy.
//!
//! A frame starts with two 32-bit numbers: its key frame's row, and how many 8-byte words follow.
//! A key frame names itself and holds all its words. Any other holds a bitmap with a bit for each
//! word, then the words that differ from its key frame's. The last word is padded with zeros.

use bytemuck::pod_read_unaligned as read;

use crate::model::{Result, bail};
use crate::system::cpu::prefetch_bytes;

/// Interleaved streams may each need a key frame of their own.
const KEYS_COMPARED: usize = 16;
const WORDS_COMPARED: usize = 64;
const MIN_USES_OF_A_KEY: usize = 16;

struct Key {
    row: usize,
    words: Vec<u64>,
    uses: usize,
    /// Words spent on it and on its differences.
    cost: usize,
}

impl Key {
    fn rough_distance(&self, words: &[u64]) -> usize {
        // An odd stride, so that it does not stay in one column of an image.
        let pairs = self.words.iter().zip(words).step_by((words.len() / WORDS_COMPARED) | 1);
        pairs.filter(|(a, b)| a != b).count()
    }

    /// A difference that costs more than the average so far is better spent on a new key.
    fn suits(&self, changed: usize) -> bool {
        changed <= self.words.len() / 2
            && (self.uses < MIN_USES_OF_A_KEY || changed * self.uses <= self.cost)
    }
}

/// The encoded frames and their offsets, or `None` if they would take more than `limit` bytes.
pub(super) fn encode(plain: &[u8], width: usize, limit: usize) -> Option<(Vec<u8>, Vec<u32>)> {
    if width >= limit {
        return None;
    }
    let mut words = vec![0u64; width.div_ceil(8)];
    let mut bitmap = vec![0u64; words.len().div_ceil(64)];
    let mut changed = words.clone();
    let mut keys: Vec<Key> = Vec::new();
    let (mut out, mut offsets) = (Vec::new(), Vec::new());
    for (row, frame) in plain.chunks_exact(width).enumerate() {
        bytemuck::cast_slice_mut(&mut words)[..width].copy_from_slice(frame);
        offsets.push(out.len() as u32);
        let recent = keys.iter_mut().rev().take(KEYS_COMPARED);
        let nearest = recent.min_by_key(|key| key.rough_distance(&words));
        let count =
            nearest.as_ref().map_or(0, |k| diff(&k.words, &words, &mut bitmap, &mut changed));
        if let Some(key) = nearest.filter(|key| key.suits(count)) {
            key.uses += 1;
            key.cost += count;
            push_frame(&mut out, key.row, &bitmap, &changed[..count]);
        } else {
            push_frame(&mut out, row, &[], &words);
            keys.push(Key { row, words: words.clone(), uses: 1, cost: words.len() });
        }
        if out.len() > limit {
            return None;
        }
    }
    out.shrink_to_fit();
    Some((out, offsets))
}

fn diff(key: &[u64], words: &[u64], bitmap: &mut [u64], changed: &mut [u64]) -> usize {
    let mut count = 0;
    for ((key, words), bits) in key.chunks(64).zip(words.chunks(64)).zip(bitmap) {
        *bits = 0;
        for (bit, (old, new)) in key.iter().zip(words).enumerate() {
            *bits |= u64::from(old != new) << bit;
            changed[count] = *new;
            count += usize::from(old != new);
        }
    }
    count
}

fn push_frame(out: &mut Vec<u8>, key_row: usize, bitmap: &[u64], words: &[u64]) {
    out.extend_from_slice(bytemuck::bytes_of(&[key_row as u32, words.len() as u32]));
    out.extend_from_slice(bytemuck::cast_slice(bitmap));
    out.extend_from_slice(bytemuck::cast_slice(words));
}

fn header(bytes: &[u8]) -> (usize, usize) {
    let [key_row, count]: [u32; 2] = read(&bytes[..8]);
    (key_row as usize, count as usize)
}

/// Finds each frame, and checks everything that [`copy`] relies on.
pub(super) fn index(bytes: &[u8], width: usize) -> Result<Vec<u32>> {
    let words = width.div_ceil(8);
    let mut offsets: Vec<u32> = Vec::new();
    let mut rest = bytes;
    while rest.len() >= 8 {
        let (row, (key_row, count)) = (offsets.len(), header(rest));
        let bitmap_len = if key_row == row { 0 } else { 8 * words.div_ceil(64) };
        let Some((frame, after)) = rest.split_at_checked(8 + bitmap_len + 8 * count) else { break };
        let is_sound = if key_row == row {
            count == words
        } else {
            let bitmap = frame[8..8 + bitmap_len].as_chunks().0;
            let ones: u32 = bitmap.iter().map(|bits| u64::from_le_bytes(*bits).count_ones()).sum();
            let last = u64::from_le_bytes(bitmap[bitmap.len() - 1]);
            key_row < row
                && header(&bytes[offsets[key_row] as usize..]).0 == key_row
                && ones as usize == count
                && last.leading_zeros() as usize >= 64 * bitmap.len() - words
        };
        if !is_sound {
            break;
        }
        offsets.push((bytes.len() - rest.len()) as u32);
        rest = after;
    }
    if !rest.is_empty() {
        bail!(Corrupt, "its frame {} is malformed", offsets.len());
    }
    Ok(offsets)
}

/// The bytes from the words of a frame's key frame on.
#[inline(always)]
pub(super) fn key_of<'a>(bytes: &'a [u8], offsets: &[u32], row: usize) -> &'a [u8] {
    let (key_row, _) = header(&bytes[offsets[row] as usize..]);
    &bytes[offsets[key_row] as usize + 8..]
}

/// Rebuilds one frame in `out`, which has the frame's width.
pub(super) fn copy(bytes: &[u8], offsets: &[u32], row: usize, out: &mut [u8]) {
    let key = &key_of(bytes, offsets, row)[..out.len()];
    let frame = &bytes[offsets[row] as usize..];
    if header(frame).0 == row { out.copy_from_slice(key) } else { apply(frame, key, out) }
}

/// The row of a frame's key frame.
pub(super) fn key_row(frame: &[u8]) -> Option<usize> {
    (frame.len() >= 8).then(|| header(frame).0)
}

/// As [`copy`], from a frame and a key frame that [`index`] has not seen. Returns whether they fit.
pub(crate) fn rebuild(frame: &[u8], key_frame: &[u8], out: &mut [u8]) -> bool {
    let words = out.len().div_ceil(8);
    if key_frame.len() != 8 + 8 * words || key_row(frame) != key_row(key_frame) {
        return false;
    }
    let (key, (_, count)) = (&key_frame[8..][..out.len()], header(frame));
    if frame.len() == 8 + 8 * (words.div_ceil(64) + count) {
        apply(frame, key, out);
    } else if frame == key_frame {
        out.copy_from_slice(key);
    } else {
        return false;
    }
    true
}

#[inline]
fn apply(frame: &[u8], key: &[u8], out: &mut [u8]) {
    let (_, count) = header(frame);
    let (bitmap, changed) = frame[8..].as_chunks::<8>().0.split_at(out.len().div_ceil(8 * 64));
    prefetch_bytes(changed[..count].as_flattened());
    out.copy_from_slice(key);
    let mut changed = changed[..count].iter();
    let (whole_words, last_bytes) = out.as_chunks_mut::<8>();
    for (block, bits) in bitmap.iter().enumerate() {
        let mut bits = u64::from_le_bytes(*bits);
        while bits != 0 {
            let Some(word) = changed.next() else { return };
            match whole_words.get_mut(64 * block + bits.trailing_zeros() as usize) {
                Some(target) => *target = *word,
                None => last_bytes.copy_from_slice(&word[..last_bytes.len()]),
            }
            bits &= bits - 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    /// Frames from `streams` interleaved scenes, each of which drifts.
    fn frames(width: usize, streams: usize, random: &mut StdRng) -> Vec<u8> {
        let mut scenes: Vec<Vec<u8>> =
            (0..streams).map(|_| (0..width).map(|_| random.random()).collect()).collect();
        let mut plain = Vec::new();
        for row in 0..120 {
            let scene = &mut scenes[row % streams];
            scene[random.random_range(0..width)] = random.random();
            scene[width - 1] = random.random();
            plain.extend_from_slice(scene);
        }
        plain
    }

    #[test]
    fn every_frame_comes_back_and_similar_frames_shrink() {
        let mut random = StdRng::seed_from_u64(0);
        for (width, streams) in [(512, 1), (513, 1), (1031, 4), (7056, 1), (7056, 8)] {
            let plain = frames(width, streams, &mut random);
            let (bytes, offsets) = encode(&plain, width, plain.len() / 3).unwrap();
            assert_eq!(index(&bytes, width).unwrap(), offsets);
            for (row, frame) in plain.chunks(width).enumerate() {
                let mut out = vec![0xAA; width];
                copy(&bytes, &offsets, row, &mut out);
                assert_eq!(out, frame);
            }
        }
    }

    #[test]
    fn noise_is_declined() {
        let plain = frames(1024, 120, &mut StdRng::seed_from_u64(0));
        assert!(encode(&plain, 1024, plain.len() / 2).is_none());
    }

    #[test]
    fn malformed_frames_are_refused_or_stay_in_bounds() {
        let mut random = StdRng::seed_from_u64(0);
        let plain = frames(515, 2, &mut random);
        let (bytes, _) = encode(&plain, 515, usize::MAX).unwrap();
        let mut refused = 0;
        for _ in 0..2000 {
            let mut damaged = bytes.clone();
            damaged[random.random_range(0..bytes.len())] ^= 1 << random.random_range(0..8);
            match index(&damaged, 515) {
                Ok(at) => (0..at.len()).for_each(|row| copy(&damaged, &at, row, &mut [0; 515])),
                Err(_) => refused += 1,
            }
        }
        assert!(refused > 100);
    }
}
