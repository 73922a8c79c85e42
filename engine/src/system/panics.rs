//! Turning the panics of libraries that trust their input into errors.

use std::cell::Cell;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

thread_local! {
    static IS_CATCHING: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work`, and returns the message if it panics.
pub fn caught<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    static QUIETEN: Once = Once::new();
    // Such a panic is reported as an error, so it is not printed too. All others are as before.
    if !std::thread::panicking() {
        QUIETEN.call_once(|| {
            let print = panic::take_hook();
            panic::set_hook(Box::new(move |info| {
                if !IS_CATCHING.get() {
                    print(info);
                }
            }));
        });
    }
    let was_catching = IS_CATCHING.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    IS_CATCHING.set(was_catching);
    result.map_err(|payload| match payload.downcast::<String>() {
        Ok(message) => *message,
        Err(other) => other.downcast_ref::<&str>().unwrap_or(&"a panic").to_string(),
    })
}
