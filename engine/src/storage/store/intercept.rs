//! Putting a test's own disk beneath a file.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use redb::StorageBackend;

type Backend = Box<dyn StorageBackend>;

type Wrap = Arc<dyn Fn(Backend) -> Backend + Send + Sync>;

static WRAPS: Mutex<BTreeMap<PathBuf, Wrap>> = Mutex::new(BTreeMap::new());

/// While this lives, each open of its path goes through its backend.
pub struct Interception(PathBuf);

pub fn intercept(
    path: &Path,
    wrap: impl Fn(Backend) -> Backend + Send + Sync + 'static,
) -> Interception {
    WRAPS.lock().insert(path.into(), Arc::new(wrap));
    Interception(path.into())
}

impl Drop for Interception {
    fn drop(&mut self) {
        WRAPS.lock().remove(&self.0);
    }
}

pub(super) fn of(path: &Path) -> Option<Wrap> {
    WRAPS.lock().get(path).cloned()
}
