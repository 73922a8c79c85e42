//! One heap on huge pages for blocks of the sizes that the cache and the index use.
//!
//! glibc has a heap for each thread. Chunks are written by one thread and loaded by others, so each
//! of those heaps can grow to the whole cache budget. Allocators with size classes instead waste up
//! to a quarter of each chunk.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use dlmalloc::Dlmalloc;
use nix::libc;

/// Smaller blocks are too frequent for one lock, and larger ones go straight back to the system.
const HEAP_SIZES: Range<usize> = 8 << 10..16 << 20;
const SEGMENT_BYTES: usize = 32 << 20;
const PAGE_BYTES: usize = 4096;

/// The allocator of the command and of the Python package.
///
/// With it the cache takes its budget only once, whichever threads fill it, and sampling is faster.
/// On systems other than Linux it is the system's allocator.
///
/// ```
/// #[global_allocator]
/// static ALLOCATOR: replaydb::Allocator = replaydb::Allocator;
/// # assert_eq!(vec![1u8; 1 << 20].len(), 1 << 20);
/// ```
#[derive(Clone, Copy, Debug, Default)]
pub struct Allocator;

// SAFETY: a block's size alone says which of two allocators owns it, and the heap is locked.
unsafe impl GlobalAlloc for Allocator {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: both have the caller's contract.
        unsafe {
            match HEAP_SIZES.contains(&layout.size()) {
                true => heap().malloc(layout.size(), layout.align()),
                false => System.alloc(layout),
            }
        }
    }

    #[inline]
    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the block goes back to where `alloc` got it.
        unsafe {
            match HEAP_SIZES.contains(&layout.size()) {
                true => heap().free(block, layout.size(), layout.align()),
                false => System.dealloc(block, layout),
            }
        }
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: a block that is not null has the layout's size, and the advice changes none of it.
        unsafe {
            if !HEAP_SIZES.contains(&layout.size()) {
                let (block, size) = (System.alloc_zeroed(layout), layout.size());
                // Faulting in a batch of camera frames page by page takes a tenth of decoding it.
                if size >= HEAP_SIZES.end && !block.is_null() {
                    let pages = block.add(block.align_offset(PAGE_BYTES));
                    libc::madvise(pages.cast(), size - 2 * PAGE_BYTES, libc::MADV_HUGEPAGE);
                }
                return block;
            }
            let block = self.alloc(layout);
            if !block.is_null() {
                block.write_bytes(0, layout.size());
            }
            block
        }
    }

    /// A block of the heap always moves, since shrinking one in place would leave an odd hole.
    #[inline]
    unsafe fn realloc(&self, block: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller vouches for the new layout, and both blocks hold what is copied.
        unsafe {
            if !HEAP_SIZES.contains(&layout.size()) && !HEAP_SIZES.contains(&size) {
                return System.realloc(block, layout, size);
            }
            let moved = self.alloc(Layout::from_size_align_unchecked(size, layout.align()));
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(block, size.min(layout.size()));
                self.dealloc(block, layout);
            }
            moved
        }
    }
}

type LockedHeap = MutexGuard<'static, Dlmalloc<Segments>>;

fn heap() -> LockedHeap {
    // The standard library's lock, which a forked child can release whoever was waiting for it.
    static HEAP: Mutex<Dlmalloc<Segments>> = Mutex::new({
        let mut heap = Dlmalloc::new_with_allocator(Segments);
        heap.set_max_release_check_rate(64);
        heap
    });
    // It has no destructor, since a thread may fork after those have run.
    thread_local!(static HELD_FOR_A_FORK: Cell<Option<ManuallyDrop<LockedHeap>>> = const { Cell::new(None) });
    extern "C" fn hold() {
        HELD_FOR_A_FORK.set(Some(ManuallyDrop::new(heap())));
    }
    extern "C" fn release() {
        drop(HELD_FOR_A_FORK.take().map(ManuallyDrop::into_inner));
    }
    static HAS_HANDLERS: AtomicBool = AtomicBool::new(false);
    if !HAS_HANDLERS.load(Relaxed) && !HAS_HANDLERS.swap(true, Relaxed) {
        // SAFETY: the handlers only take the lock before a fork, and release it on both sides.
        unsafe { libc::pthread_atfork(Some(hold), Some(release), Some(release)) };
    }
    HEAP.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Gives back the segments that are free. A cache's chunks lie scattered, so most become free only
/// with its last few, after the heap has last looked.
pub(crate) fn release_free_segments() {
    // SAFETY: the heap is locked, and no block in use is touched.
    unsafe { heap().trim(0) };
}

/// The heap's memory. A segment is given back once all of it is free.
struct Segments;

// SAFETY: a segment is a private mapping of its own, which is unmapped only whole.
unsafe impl dlmalloc::Allocator for Segments {
    fn alloc(&self, least: usize) -> (*mut u8, usize, u32) {
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // Segments that touched would be merged, and then seldom be all free, so a page is left over.
        let least = least + PAGE_BYTES;
        for bytes in [SEGMENT_BYTES.max(least), least] {
            // SAFETY: the mapping is new, and the advice changes none of its contents.
            unsafe {
                let start = libc::mmap(null_mut(), bytes, access, kind, -1, 0);
                if start != libc::MAP_FAILED {
                    libc::madvise(start, bytes, libc::MADV_HUGEPAGE);
                    return (start.cast(), bytes - PAGE_BYTES, 0);
                }
            }
        }
        (null_mut(), 0, 0)
    }

    fn free(&self, start: *mut u8, bytes: usize) -> bool {
        // SAFETY: the heap has let go of this segment.
        unsafe { libc::munmap(start.cast(), bytes + PAGE_BYTES) == 0 }
    }

    fn remap(&self, _: *mut u8, _: usize, _: usize, _: bool) -> *mut u8 {
        null_mut()
    }

    fn free_part(&self, _: *mut u8, _: usize, _: usize) -> bool {
        false
    }

    /// The heap frees whole segments only if this is true.
    fn can_release_part(&self, _: u32) -> bool {
        true
    }

    fn allocates_zeros(&self) -> bool {
        true
    }

    fn page_size(&self) -> usize {
        PAGE_BYTES
    }
}
