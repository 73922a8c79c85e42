//! What this process uses, by the kernel's count.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use crate::other::{Other, role};
use crate::support::Scratch;

pub const MIB: u64 = 1 << 20;

/// A number from one of the kernel's reports on this process.
pub fn own(report: &str, key: &str) -> u64 {
    let text = std::fs::read_to_string(format!("/proc/self/{report}")).unwrap();
    let line = text.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    line.split_whitespace().next().unwrap().parse().unwrap()
}

pub fn private_bytes() -> u64 {
    own("status", "RssAnon:") * 1024
}

/// The most private memory since it was started. The kernel's own peak counts mapped pages of the
/// file too, so this samples.
pub struct Peak(Arc<AtomicU64>);

impl Peak {
    pub fn start() -> Self {
        let peak = Arc::new(AtomicU64::new(0));
        let shared = Arc::downgrade(&peak);
        std::thread::spawn(move || {
            while shared.upgrade().map(|peak| peak.fetch_max(private_bytes(), Relaxed)).is_some() {
                std::thread::sleep(Duration::from_millis(2));
            }
        });
        Self(peak)
    }

    pub fn bytes(&self) -> u64 {
        self.0.load(Relaxed).max(private_bytes())
    }
}

/// Runs the calling test's `work` where no other test adds to the process's counters.
pub fn in_a_process_of_its_own(work: impl FnOnce(&Path)) {
    let Some(path) = role() else {
        let scratch = Scratch::new();
        return drop(Other::start(&scratch.path()).wait_for("passed alone"));
    };
    work(&path);
    println!("passed alone");
}
