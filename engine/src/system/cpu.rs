//! Making use of the processor at hand. Nothing here changes a result.

#[cfg(feature = "testing")]
thread_local! {
    /// Keeps this thread off the vector instructions that are chosen at run time.
    pub static IS_PORTABLE: std::cell::Cell<bool> = const { std::cell::Cell::new(false) };
}

/// Starts loading the cache line that holds `value`, so that the wait overlaps other work.
#[inline(always)]
pub(crate) fn prefetch<T>(value: &T) {
    prefetch_address(value);
}

#[inline(always)]
pub(crate) fn prefetch_address<T>(address: *const T) {
    #[cfg(target_arch = "x86_64")]
    #[allow(unsafe_code)]
    // SAFETY: every x86-64 processor has SSE, and a prefetch neither reads nor faults.
    unsafe {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        _mm_prefetch::<_MM_HINT_T0>(address.cast());
    }
    #[cfg(target_arch = "aarch64")]
    #[allow(unsafe_code)]
    // SAFETY: every such processor has the instruction, and a prefetch neither reads nor faults.
    unsafe {
        std::arch::asm!(
            "prfm pldl1keep, [{}]",
            in(reg) address,
            options(nostack, preserves_flags, readonly)
        );
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

#[inline(always)]
pub(crate) fn prefetch_bytes(bytes: &[u8]) {
    let mut offset = 0;
    while let Some(byte) = bytes.get(offset) {
        prefetch(byte);
        offset += 64;
    }
    if let Some(last) = bytes.last() {
        prefetch(last);
    }
}

/// Runs `work` with AVX2 if the processor has it. That applies only to what is inlined into it, so
/// the closure and its callees need `#[inline(always)]`.
#[inline(always)]
pub(crate) fn vectorised<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        #[allow(unsafe_code)]
        // SAFETY: the processor has every feature that the function enables.
        return unsafe { with_avx2(work) };
    }
    work()
}

/// As [`vectorised`], but with AVX-512 where it can be. It is for arithmetic that fills whole vectors.
#[inline(always)]
pub(crate) fn widely_vectorised<T>(work: impl FnOnce() -> T) -> T {
    // Processors that have only the first slow their clock down for it.
    #[cfg(target_arch = "x86_64")]
    if has_avx2() && is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512vbmi2")
    {
        #[allow(unsafe_code)]
        // SAFETY: the processor has every feature that the function enables.
        return unsafe { with_avx512(work) };
    }
    vectorised(work)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx512f")]
fn with_avx512<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cfg(target_arch = "x86_64")]
#[inline]
fn has_avx2() -> bool {
    #[cfg(feature = "testing")]
    if IS_PORTABLE.get() {
        return false;
    }
    is_x86_feature_detected!("avx2")
        && is_x86_feature_detected!("bmi1")
        && is_x86_feature_detected!("bmi2")
        && is_x86_feature_detected!("popcnt")
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2,bmi1,bmi2,popcnt")]
fn with_avx2<T>(work: impl FnOnce() -> T) -> T {
    work()
}
