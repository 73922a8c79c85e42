//! Memory for large arrays that is not their own, so that they are filled where they are needed.

use std::any::Any;
use std::cell::RefCell;
use std::fmt::Debug;
use std::ops::DerefMut;

/// It is aligned for any element.
pub trait Loan: Any + Debug + DerefMut<Target = [u8]> + Send + Sync {}

type Lender = Box<dyn Fn(usize) -> Option<Box<dyn Loan>>>;

thread_local! {
    static LENDER: RefCell<Option<Lender>> = const { RefCell::new(None) };
}

/// While `work` runs, `lend` is asked for the bytes of each large array of a batch. It may decline.
pub fn with_lender<T>(
    lend: impl Fn(usize) -> Option<Box<dyn Loan>> + 'static,
    work: impl FnOnce() -> T,
) -> T {
    let outer = LENDER.replace(Some(Box::new(lend)));
    let result = work();
    LENDER.set(outer);
    result
}

pub(super) fn borrow(bytes: usize) -> Option<Box<dyn Loan>> {
    LENDER.with_borrow(|lend| lend.as_ref()?(bytes))
}
