//! Who has changed a table, so that `resume` rewinds only what its own run wrote.
//!
//! A table has a *mark*, which gets a new value at a change from outside the run. Checkpoints keep
//! it, so while the two are equal, all that has changed since came from the run.

use crate::model::Author;

#[derive(Clone, Copy, Default)]
pub(crate) struct Authorship {
    settled_mark: u64,
    /// Whether these are the run's is left open, since their author may yet call `resume`.
    recent: Option<Changes>,
    /// Steps before this were there when the database was opened.
    pub inherited_head: u64,
}

#[derive(Clone, Copy)]
struct Changes {
    /// [`Author::Outsider`] if there are several.
    author: Author,
    mark_if_outside: u64,
    has_borrowed_steps: bool,
    has_evicting_import: bool,
}

impl Authorship {
    pub fn set_mark(&mut self, mark: u64) {
        (self.settled_mark, self.recent) = (mark, None);
    }

    #[inline]
    pub fn note_change(&mut self, author: Author, new_mark: impl FnOnce() -> u64) {
        let first = || Changes {
            author,
            mark_if_outside: new_mark(),
            has_borrowed_steps: false,
            has_evicting_import: false,
        };
        let recent = self.recent.get_or_insert_with(first);
        if recent.author != author {
            recent.author = Author::Outsider;
        }
    }

    /// A change to what the table holds that is no recording: an import, an edit or a restore.
    pub fn note_borrowed_steps(&mut self, author: Author, new_mark: impl FnOnce() -> u64) {
        self.note_change(author, new_mark);
        self.recent.iter_mut().for_each(|recent| recent.has_borrowed_steps = true);
    }

    /// An import that pushes steps out may only repeat one that the run has since evicted, as in a
    /// script that imports at every start. Keeping it would then cost the run its own steps.
    pub fn note_evicting_import(&mut self, author: Author, new_mark: impl FnOnce() -> u64) {
        self.note_change(author, new_mark);
        self.recent.iter_mut().for_each(|recent| recent.has_evicting_import = true);
    }

    /// Whether joining the run now would have such an import rewound.
    pub fn loses_import_by_joining(&self) -> bool {
        let is_lost = |r: Changes| r.has_evicting_import && !r.has_borrowed_steps;
        self.is_only_changed_by(Author::Opener) && self.recent.is_some_and(is_lost)
    }

    pub fn mark(&self, run: Option<Author>) -> u64 {
        let outside = self.recent.filter(|recent| Some(recent.author) != run);
        outside.map_or(self.settled_mark, |recent| recent.mark_if_outside)
    }

    /// Decides for good whose the changes so far are.
    pub fn settle(&mut self, run: Option<Author>) {
        self.set_mark(self.mark(run));
    }

    /// As [`Self::settle`], for a run that `joiner` takes over. What it wrote before counts as the
    /// run's, but what it imported or restored is what it wants to go on with.
    pub fn settle_for_joiner(&mut self, joiner: Author) {
        self.settle(Some(joiner).filter(|_| !self.recent.is_some_and(|r| r.has_borrowed_steps)));
    }

    pub fn is_only_changed_by(&self, author: Author) -> bool {
        self.recent.is_some_and(|recent| recent.author == author)
    }
}
