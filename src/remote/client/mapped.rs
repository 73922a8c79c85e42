//! An array's memory that is a block of the server's, and goes back when the array is dropped.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions};
use parking_lot::Mutex;

use crate::data::loan::Loan;
use crate::process::forks;
use crate::remote::block::BlockId;

/// The names of the blocks to give back with the next draw.
pub(super) type Returns = Arc<Mutex<Vec<u64>>>;

#[derive(Debug)]
pub(super) struct Mapped {
    map: MmapMut,
    /// Dropped after the map.
    _receipt: Receipt,
}

#[derive(Debug)]
struct Receipt {
    name: u64,
    forks_before: u64,
    returns: Returns,
}

impl Mapped {
    pub fn new(block: &BlockId, returns: &Returns) -> Option<Self> {
        let receipt =
            Receipt { name: block.name, forks_before: forks()?, returns: returns.clone() };
        // Reading the file instead makes a learner with large batches a third slower.
        #[allow(unsafe_code)]
        // SAFETY: the file is sealed at its size, and the server does not write to it again until it
        // has been given back. What the caller writes stays in this process.
        let map = unsafe { MmapOptions::new().map_copy(&block.open()?) }.ok()?;
        Some(Self { map, _receipt: receipt })
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        // After a fork, another process may have the array too.
        if forks() == Some(self.forks_before) {
            self.returns.lock().push(self.name);
        }
    }
}

impl Loan for Mapped {}

impl Deref for Mapped {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.map
    }
}

impl DerefMut for Mapped {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }
}
