use std::time::{Duration, Instant};

use crate::error::{ErrorKind, Result, bail};
use crate::read::Batch;

/// Polled, because the writer may be another process.
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// Tries `draw` until it has something to sample, or `timeout` has passed.
pub(super) fn until_drawn(timeout: Duration, draw: impl Fn() -> Result<Batch>) -> Result<Batch> {
    let start = Instant::now();
    loop {
        match (draw(), timeout.checked_sub(start.elapsed())) {
            (Err(error), left) if error.kind() == ErrorKind::NothingToSample => match left {
                Some(left) => std::thread::sleep(left.min(POLL_INTERVAL)),
                None => bail!(TimedOut, "timed out: {error}"),
            },
            (other, _) => return other,
        }
    }
}
