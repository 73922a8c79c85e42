//! A table's name, which can change while earlier ones are borrowed.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

pub(crate) struct Name {
    first: Link,
    current: AtomicUsize,
    is_deleted: AtomicBool,
}

/// Each name that it has had, once.
struct Link {
    text: String,
    later: OnceLock<Box<Link>>,
}

impl Link {
    fn new(text: &str) -> Self {
        Self { text: text.into(), later: OnceLock::new() }
    }
}

impl Name {
    /// An empty one is that of a deleted table.
    pub fn new(text: &str) -> Self {
        Self { first: Link::new(text), current: 0.into(), is_deleted: text.is_empty().into() }
    }

    /// Of a deleted table, the last that it had.
    pub fn get(&self) -> &str {
        let mut links = std::iter::successors(Some(&self.first), |link| Some(link.later.get()?));
        &links.nth(self.current.load(SeqCst)).unwrap_or(&self.first).text
    }

    /// `None` if the table has been deleted.
    pub fn in_use(&self) -> Option<&str> {
        (!self.is_deleted()).then(|| self.get())
    }

    #[inline]
    pub fn is_deleted(&self) -> bool {
        self.is_deleted.load(SeqCst)
    }

    /// An empty one marks the table as deleted. Only one thread at a time may call this.
    pub fn set(&self, text: &str) {
        if !text.is_empty() {
            let (mut link, mut position) = (&self.first, 0);
            while link.text != text {
                (link, position) =
                    (link.later.get_or_init(|| Link::new(text).into()), position + 1);
            }
            self.current.store(position, SeqCst);
        }
        self.is_deleted.store(text.is_empty(), SeqCst);
    }
}
