//! Reading many small spans of the file, whether they are in the page cache or on the disk.
//!
//! From the page cache a map is five times as fast as a call for each span. But a map waits for the
//! disk one page at a time. So after any read from the disk, the next spans are all asked for before
//! the first is awaited.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;

use super::disk::Disk;
use crate::system::map::Map;
use crate::system::page_cache;

/// The spans that are read together, and so the memory that this takes.
const WAVE_SPANS: usize = 4096;
const WAVE_BYTES: u64 = 4 << 20;
/// Spans this long gain nothing from a map.
const LONG_SPAN_BYTES: u64 = 32 << 10;
/// Spans this near to each other are read in one call.
const JOINED_GAP_BYTES: u64 = 2048;
/// A prefetch waits for its page's address, and those waits overlap only within a short loop. So
/// spans are prefetched so many at a time, while the ones before are copied.
const STRIDE: usize = 32;
/// So many waves must need no disk before the map is used again.
const WAVES_TO_WARM: u8 = 4;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Span {
    pub offset: u64,
    pub len: usize,
}

impl Span {
    fn end(self) -> u64 {
        self.offset + self.len as u64
    }
}

pub(super) struct Scattered {
    file: File,
    map: Mutex<Option<Arc<Map>>>,
    cold_waves: AtomicU8,
}

impl Scattered {
    pub fn new(file: File) -> Self {
        page_cache::forgo_readahead(&file);
        Self { file, map: Mutex::default(), cold_waves: WAVES_TO_WARM.into() }
    }

    /// A map that has the first `len` bytes, if the system allows one.
    fn map(&self, len: u64) -> Option<Arc<Map>> {
        let mut map = self.map.lock();
        if !map.as_ref().is_some_and(|map| map.len() >= len && !map.is_spoilt()) {
            // It goes beyond the end, so that a growing file seldom has to be mapped again.
            *map = Map::new(&self.file, 4 * len.max(1 << 30)).map(Arc::new);
        }
        map.clone()
    }
}

impl Disk {
    /// Starts reading bytes that will be needed, so that they do not each wait for the disk.
    pub fn ask_for(&self, bytes: std::ops::Range<u64>) {
        if let Some(own) = &self.scattered {
            page_cache::ask_for(&own.file, bytes.start, (bytes.end - bytes.start) as usize);
        }
    }

    /// Passes a copy of each span to `visit`, in order. One that cannot be read is empty or wrong,
    /// so the caller must check it. None lies beyond `len`.
    pub fn read_spans(&self, spans: &[Span], len: u64, mut visit: impl FnMut(usize, &[u8])) {
        let mut first = 0;
        while first < spans.len() {
            let (mut end, mut bytes) = (first, 0);
            while end < spans.len().min(first + WAVE_SPANS) && bytes < WAVE_BYTES {
                (end, bytes) = (end + 1, bytes + spans[end].len as u64);
            }
            let wave = &spans[first..end];
            let visit = |index, bytes: &[u8]| visit(first + index, bytes);
            match &self.scattered {
                Some(own) => self.read_wave(own, (wave, bytes), len, visit),
                None => self.read_by_calls(wave, visit),
            }
            first = end;
        }
    }

    fn read_wave(
        &self,
        own: &Scattered,
        (wave, bytes): (&[Span], u64),
        len: u64,
        visit: impl FnMut(usize, &[u8]),
    ) {
        let (cold_waves, before) = (own.cold_waves.load(Relaxed), page_cache::disk_reads());
        let suits_a_map = cold_waves == 0 && bytes < LONG_SPAN_BYTES * wave.len() as u64;
        match suits_a_map.then(|| own.map(len)).flatten() {
            Some(map) => read_from_map(&map, wave, visit),
            None => self.read_by_calls(wave, visit),
        }
        if page_cache::disk_reads() != before {
            own.cold_waves.store(WAVES_TO_WARM, Relaxed);
        } else if cold_waves > 0 {
            own.cold_waves.store(cold_waves - 1, Relaxed);
        }
    }

    fn read_by_calls(&self, wave: &[Span], mut visit: impl FnMut(usize, &[u8])) {
        let mut order: Vec<usize> = (0..wave.len()).collect();
        order.sort_unstable_by_key(|&index| wave[index].offset);
        // Each call with its place in the buffer, and each span's call.
        let (mut calls, mut call_of) = (Vec::<(Span, usize)>::new(), vec![0; wave.len()]);
        for index in order {
            let span = wave[index];
            match calls.last_mut() {
                Some((last, _)) if span.offset <= last.end() + JOINED_GAP_BYTES => {
                    last.len = (last.end().max(span.end()) - last.offset) as usize;
                }
                last => {
                    let start = last.map_or(0, |(last, start)| *start + last.len);
                    calls.push((span, start));
                }
            }
            call_of[index] = calls.len() - 1;
        }
        let total = calls.last().map_or(0, |(last, start)| start + last.len);
        let Ok(mut buffer) = crate::model::memory::zeroed(total) else {
            return (0..wave.len()).for_each(|index| visit(index, &[]));
        };
        if calls.len() > 1 {
            calls.iter().for_each(|(call, _)| self.ask_for(call.offset..call.end()));
        }
        for (call, start) in &calls {
            let _ = self.read_into(call.offset, &mut buffer[*start..][..call.len]);
        }
        for (index, span) in wave.iter().enumerate() {
            let (call, start) = calls[call_of[index]];
            visit(index, &buffer[start + (span.offset - call.offset) as usize..][..span.len]);
        }
    }
}

/// The copy is what gets checked, since the file may change at any moment.
#[inline]
fn read_from_map(map: &Map, wave: &[Span], mut visit: impl FnMut(usize, &[u8])) {
    let map = map.guarded();
    let prefetch = |spans: &[Span]| {
        spans.iter().for_each(|span| map.prefetch(span.offset));
        for span in spans {
            map.prefetch(span.offset + span.len as u64 / 2);
            map.prefetch(span.end().saturating_sub(1));
        }
    };
    let mut buffer = vec![0; wave.iter().map(|span| span.len).max().unwrap_or(0)];
    let mut later = wave.chunks(STRIDE);
    later.next().into_iter().for_each(prefetch);
    for (index, span) in wave.iter().enumerate() {
        if index % STRIDE == 0 {
            later.next().into_iter().for_each(prefetch);
        }
        let copy = &mut buffer[..span.len];
        map.copy(span.offset, copy);
        visit(index, copy);
    }
}
