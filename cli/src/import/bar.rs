use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use indicatif::{HumanBytes, ProgressBar};
use replaydb::ImportProgress;

use crate::progress;

/// An import's progress, if standard error is a terminal. It goes when this is dropped.
pub struct ImportBar {
    bar: ProgressBar,
    has_urls: AtomicBool,
    is_importing: AtomicBool,
}

impl Default for ImportBar {
    fn default() -> Self {
        let bar =
            progress::style().into_iter().fold(ProgressBar::no_length(), ProgressBar::with_style);
        Self { bar, has_urls: false.into(), is_importing: false.into() }
    }
}

impl ImportBar {
    /// Whether any steps have been read.
    pub fn is_importing(&self) -> bool {
        self.is_importing.load(Relaxed)
    }

    pub fn show_for_urls(&self, progress: ImportProgress) {
        if self.has_urls.load(Relaxed) || matches!(progress, ImportProgress::Fetching { .. }) {
            self.show(progress);
        }
    }

    pub fn show(&self, progress: ImportProgress) {
        let (stage, done, total) = match progress {
            ImportProgress::Fetching { done, total, wait } => {
                self.has_urls.store(true, Relaxed);
                self.bar.set_prefix(match wait.as_secs() {
                    0 => format!(", {} fetched", HumanBytes(done)),
                    seconds => format!(", waiting {seconds} s for the server's rate limit"),
                });
                if self.is_importing() {
                    return;
                }
                ("fetching", done, total.max(1))
            }
            ImportProgress::Checking { done, total } if !self.has_urls.load(Relaxed) => {
                ("checking", done, total)
            }
            ImportProgress::Importing { done, total } => {
                self.is_importing.store(true, Relaxed);
                ("importing", done, total)
            }
            _ => return,
        };
        if self.bar.message() != stage {
            self.bar.reset();
            self.bar.set_message(stage);
        }
        self.bar.update(|state| {
            state.set_len(total);
            state.set_pos(done);
        });
    }
}

impl Drop for ImportBar {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
