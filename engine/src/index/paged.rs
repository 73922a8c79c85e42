//! An array indexed by ever-growing numbers, of which only a moving range is held.

use std::ops::Range;

/// Pages of `N` entries. An entry that was never set, or whose page was released, is the default.
///
/// Page 0 grows by doubling, so that a small table is small.
#[derive(Debug)]
pub(crate) struct Paged<T, const N: usize = 4096> {
    first_page: u64,
    /// Empty where there is none.
    pages: Vec<Box<[T]>>,
    /// Pages before this position in `pages` have been released.
    released: usize,
}

impl<T, const N: usize> Default for Paged<T, N> {
    fn default() -> Self {
        Self { first_page: 0, pages: Vec::new(), released: 0 }
    }
}

impl<T: Clone + Default, const N: usize> Paged<T, N> {
    #[inline(always)]
    pub fn get(&self, index: u64) -> Option<&T> {
        self.pages.get(self.position_of(index))?.get(index as usize % N)
    }

    #[inline(always)]
    fn position_of(&self, index: u64) -> usize {
        (index / N as u64).wrapping_sub(self.first_page) as usize
    }

    #[inline(always)]
    pub fn value(&self, index: u64) -> T {
        self.get(index).cloned().unwrap_or_default()
    }

    #[inline(always)]
    pub fn prefetch(&self, index: u64) {
        if let Some(entry) = self.get(index) {
            crate::system::cpu::prefetch(entry);
        }
    }

    #[inline(always)]
    pub fn get_mut(&mut self, index: u64) -> &mut T {
        if self.get(index).is_none() {
            return &mut self.allocate(index)[index as usize % N];
        }
        let position = self.position_of(index);
        &mut self.pages[position][index as usize % N]
    }

    /// Returns the page of `index`, which now has that entry.
    #[cold]
    fn allocate(&mut self, index: u64) -> &mut [T] {
        let position = self.make_room(index / N as u64);
        let len = (index.min(N as u64) as usize + 1).next_power_of_two().min(N);
        let mut page = Box::from_iter((0..len).map(|_| T::default()));
        let old = &mut self.pages[position];
        page[..old.len()].swap_with_slice(old);
        *old = page;
        old
    }

    fn make_room(&mut self, page: u64) -> usize {
        if self.pages.is_empty() {
            self.first_page = page;
        }
        let missing_in_front = self.first_page.saturating_sub(page) as usize;
        self.pages.splice(0..0, std::iter::repeat_n(Box::default(), missing_in_front));
        self.first_page = self.first_page.min(page);
        let position = (page - self.first_page) as usize;
        self.pages.resize_with(self.pages.len().max(position + 1), Box::default);
        self.released = self.released.min(position);
        position
    }

    /// Visits `range` a page at a time, with the index of each part's first entry.
    #[inline]
    pub fn write(&mut self, range: Range<u64>, mut visit: impl FnMut(u64, &mut [T])) {
        let mut index = range.start;
        while index < range.end {
            let start = index as usize % N;
            let len = (N - start).min((range.end - index) as usize);
            let (last, position) = (index + len as u64 - 1, self.position_of(index));
            let is_there = self.get(last).is_some();
            let page = if is_there { &mut self.pages[position] } else { self.allocate(last) };
            visit(index, &mut page[start..start + len]);
            index += len as u64;
        }
    }

    /// The entries from `index` to the end of its page, if there are any.
    #[inline]
    pub fn rest_of_page(&self, index: u64) -> Option<&[T]> {
        let page = self.pages.get(self.position_of(index))?;
        (index as usize % N < page.len()).then(|| &page[index as usize % N..])
    }

    /// Frees the page that holds `index`.
    pub fn release_page_of(&mut self, index: u64) {
        let position = self.position_of(index);
        if let Some(page) = self.pages.get_mut(position) {
            *page = Box::default();
        }
        while self.pages.get(self.released).is_some_and(|page| page.is_empty()) {
            self.released += 1;
        }
        self.compact();
    }

    /// Frees the pages that lie wholly before `index`.
    #[inline]
    pub fn release_before(&mut self, index: u64) {
        let end =
            ((index / N as u64).saturating_sub(self.first_page) as usize).min(self.pages.len());
        if end > self.released {
            self.pages[self.released..end].fill_with(Box::default);
            self.released = end;
            self.compact();
        }
    }

    /// Shifting only once half is released keeps the cost per page constant.
    fn compact(&mut self) {
        if 2 * self.released >= self.pages.len() {
            self.pages.drain(..self.released);
            self.first_page += std::mem::take(&mut self.released) as u64;
        }
    }
}

/// The number at or after `base` whose low 32 bits are `low`.
#[inline(always)]
pub(crate) fn widen(low: u32, base: u64) -> u64 {
    base + u64::from(low.wrapping_sub(base as u32))
}
