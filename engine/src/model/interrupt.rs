//! Letting a thread's owner end its waits: Python at Ctrl-C, and the server when a client has gone.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use super::error::{Cause, Error, ErrorKind, Result};

/// The longest that a wait goes on without asking.
pub const TURN: Duration = Duration::from_millis(50);

type Check = Box<dyn Fn() -> Result<(), Cause>>;

thread_local! {
    static CHECK: RefCell<Option<Check>> = const { RefCell::new(None) };
    static IS_IN_CHECK: Cell<bool> = const { Cell::new(false) };
}

/// For the bindings. While `work` waits for a rate limiter or a server, it calls `check` now and
/// then with no table locked, and fails with that error as its `source`.
#[inline]
pub fn with_interrupts<T>(
    check: impl Fn() -> Result<(), Cause> + 'static,
    work: impl FnOnce() -> T,
) -> T {
    let outer = CHECK.replace(Some(Box::new(check)));
    let result = work();
    CHECK.set(outer);
    result
}

pub fn check() -> Result<()> {
    // It is taken out, since a signal handler may call the library.
    let (check, was_in_check) = (CHECK.take(), IS_IN_CHECK.replace(true));
    let checked = check.as_ref().map_or(Ok(()), |check| check());
    CHECK.set(check);
    IS_IN_CHECK.set(was_in_check);
    checked.map_err(|cause| Error::caused_by(ErrorKind::Interrupted, "interrupted", cause))
}

/// Whether this is a signal handler's call, beneath which another of this thread is under way.
pub fn is_in_check() -> bool {
    IS_IN_CHECK.get()
}
