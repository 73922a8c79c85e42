//! Buffers whose size the input decides. Failing to get one is an error, where `Vec` would abort.

use bytemuck::Zeroable;

use super::error::{Error, Result, error};

/// Less than this is not worth asking the system about.
const LARGE_BYTES: usize = 16 << 20;
/// What must be left beside a large buffer, for the small allocations that cannot fail.
const HEADROOM_BYTES: usize = 48 << 20;

/// Fails unless `bytes` more could be allocated now. It touches no page, and so takes no memory.
#[inline]
pub fn check(bytes: usize) -> Result<()> {
    if bytes < LARGE_BYTES { Ok(()) } else { try_out(bytes) }
}

#[cold]
fn try_out(bytes: usize) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(bytes.saturating_add(HEADROOM_BYTES)).map_err(|_| exhausted(bytes))?;
    // The compiler may take an unused allocation to have succeeded.
    std::hint::black_box(&trial);
    Ok(())
}

#[cold]
fn exhausted(bytes: usize) -> Error {
    error!(OutOfMemory, "there is not enough memory for {bytes} more bytes")
}

#[inline]
pub fn zeroed<T: Zeroable>(len: usize) -> Result<Vec<T>> {
    let bytes = len.saturating_mul(size_of::<T>());
    check(bytes)?;
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| exhausted(bytes))
}

#[inline]
pub fn with_capacity<T>(capacity: usize) -> Result<Vec<T>> {
    let mut items = Vec::new();
    grow(&mut items, capacity).map(|()| items)
}

#[inline]
pub fn collect<T>(items: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut all = with_capacity(items.len())?;
    all.extend(items);
    Ok(all)
}

#[inline]
pub fn push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    if items.len() == items.capacity() {
        grow(items, items.len().max(4))?;
    }
    items.push(item);
    Ok(())
}

#[inline]
fn grow<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    let bytes = more.saturating_mul(size_of::<T>());
    check(bytes)?;
    items.try_reserve_exact(more).map_err(|_| exhausted(bytes))
}
