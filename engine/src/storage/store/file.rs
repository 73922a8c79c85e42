//! Opening the file, and keeping up with its last commit.

use std::path::Path;
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};

use super::contents::{Contents, KnownPages};
use super::disk::Disk;
use super::format1;
use super::head::FirstPage;
use super::lease::Lease;
use super::lock::WriterLock;
use super::snapshot::Snapshot;
use super::transaction::Transaction;
use super::writer::Writer;
use crate::model::{Error, Result, bail, error};

/// How often a reader starts again because a writer has overtaken it.
const ATTEMPTS: usize = 1000;

/// What a reader has last seen of the file.
#[derive(Default)]
pub(super) struct Watch {
    pub first_page: FirstPage,
    pages: KnownPages,
}

impl Watch {
    /// The contents of the last commit, unless those are the ones that it gave last.
    pub fn look(&mut self, disk: &Arc<Disk>, is_whole: bool) -> Result<Option<Contents>> {
        let (mut page, mut attempts) = (FirstPage::read(disk)?, 1);
        while page != self.first_page || page.0.is_empty() {
            let check = |found: Contents| match is_whole {
                true => found.check_length().map(|()| found),
                false => Ok(found),
            };
            match Contents::read(disk, &page, &mut self.pages).and_then(check) {
                Ok(contents) => {
                    self.first_page = page;
                    return Ok(Some(contents));
                }
                // A commit's pages stay until the head has moved on.
                Err(cause) => {
                    let tried = std::mem::replace(&mut page, FirstPage::read(disk)?);
                    if tried == page || attempts == ATTEMPTS {
                        return Err(cause);
                    }
                    attempts += 1;
                }
            }
        }
        Ok(None)
    }
}

#[derive(Default)]
pub(super) enum Role {
    /// It stays at one commit.
    #[default]
    Frozen,
    Reader(Mutex<Watch>),
    Writer(Box<Mutex<Writer>>),
}

#[derive(Default)]
pub(crate) struct Store {
    /// `None` once it is closed.
    pub(super) latest: RwLock<Option<Arc<Contents>>>,
    pub(super) role: Role,
}

impl Store {
    pub fn open_reader(path: &Path) -> Result<Self> {
        let mut watch = Watch::default();
        let contents = watch.look(&Disk::open(path, false)?.into(), true)?;
        Ok(Self { latest: contents.map(Arc::new).into(), role: Role::Reader(watch.into()) })
    }

    pub fn open_writer(path: &Path) -> Result<Self> {
        Self::open_locked(WriterLock::take(path)?)
    }

    /// It upgrades a file of an earlier format.
    pub fn open_locked(WriterLock { disk, .. }: WriterLock) -> Result<Self> {
        let mut watch = Watch::default();
        let contents = watch.look(&disk, true)?.ok_or_else(closed)?;
        let store = Self::of_writer(contents, &watch.first_page);
        if let Role::Writer(writer) = &store.role {
            // The last writer may have died before its sync, and this one goes on from its commit.
            writer.lock().make_durable()?;
        }
        format1::upgrade(&store).map(|()| store)
    }

    pub(super) fn of_writer(contents: Contents, first_page: &FirstPage) -> Self {
        let role = Role::Writer(Box::new(Writer::new(&contents, first_page).into()));
        Self { latest: Some(contents.into()).into(), role }
    }

    pub fn is_at(&self, path: &Path) -> bool {
        self.known().is_ok_and(|contents| contents.disk.is_at(path))
    }

    pub(super) fn known(&self) -> Result<Arc<Contents>> {
        self.latest.read().clone().ok_or_else(closed)
    }

    pub(super) fn newest(&self) -> Result<Arc<Contents>> {
        if let Role::Reader(watch) = &self.role
            && let mut watch = watch.lock()
            && let Some(contents) = watch.look(&self.known()?.disk, true)?
        {
            let mut latest = self.latest.write();
            *latest = latest.is_some().then(|| contents.into());
        }
        self.known()
    }

    /// The last commit. In the writer's process its blobs stay for as long as it is kept. In any
    /// other they may go, and then fail their checksums.
    pub fn snapshot(&self) -> Result<Snapshot<'_>> {
        Ok(Snapshot::new(self, self.newest()?, None))
    }

    /// The last commit, whose blobs stay in any process that is not suspended.
    pub fn lasting_snapshot(&self) -> Result<Snapshot<'_>> {
        let disk = &self.known()?.disk;
        let lease = matches!(self.role, Role::Reader(_)).then(|| Lease::take(disk)).flatten();
        let contents = self.newest()?;
        lease.iter().for_each(|lease| lease.narrow_to(contents.head.commit));
        Ok(Snapshot::new(self, contents, lease))
    }

    /// Applies `change` atomically. It is durable on return, and may be even after a failure.
    pub fn write(&self, change: impl FnOnce(&mut Transaction) -> Result<()>) -> Result<()> {
        let Role::Writer(writer) = &self.role else {
            bail!(ReadOnly, "the database is open read-only");
        };
        let mut writer = writer.lock();
        writer.write(&self.known()?, change, |contents| *self.latest.write() = Some(contents))
    }

    pub fn close(&self) {
        match &self.role {
            Role::Writer(writer) => writer.lock().close(|| self.latest.write().take()),
            _ => *self.latest.write() = None,
        }
    }
}

pub(super) fn closed() -> Error {
    error!(Closed, "the database is closed")
}
