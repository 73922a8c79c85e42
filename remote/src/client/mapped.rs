//! An array's memory that is a block of the server's, and goes back when the array is dropped.

use std::sync::Arc;

use engine::model::Result;
use engine::system::process::forks;
use memmap2::{MmapMut, MmapOptions};
use parking_lot::Mutex;

use super::connection::Connection;
use crate::block::{BlockId, Mapped};
use crate::message::Payload;
use crate::protocol::{Call, extras};

/// The names of the blocks to give back with the next draw.
pub(super) type Returns = Arc<Mutex<Vec<u64>>>;

#[derive(Debug)]
pub(super) struct GiveBack {
    name: u64,
    forks_before: Option<u64>,
    returns: Returns,
}

/// Fails with `NotFound` if the server has closed the block, or has restarted.
pub(super) fn borrow(block: &BlockId, connection: &Connection) -> Result<Mapped<GiveBack>> {
    let forks_before = forks();
    // Reading the file instead makes a learner with large batches a third slower.
    #[allow(unsafe_code)]
    // SAFETY: the file is sealed at its size, and the server does not write to it again until it
    // has been given back. What the caller writes stays in this process.
    let map = block.open().and_then(|file| unsafe { MmapOptions::new().map_copy(&file) }.ok());
    let map = map.map_or_else(|| fetch(block, connection), Ok)?;
    let guard = GiveBack { name: block.name, forks_before, returns: connection.returns.clone() };
    Ok(Mapped { map, guard })
}

/// For a process that is out of file descriptors, say. Drawing again would skip steps of a queue.
fn fetch(block: &BlockId, connection: &Connection) -> Result<MmapMut> {
    let (_, arrays) =
        connection.ask::<()>(&Call::Block { name: block.name }, &Payload::default())?;
    let bytes: Vec<u8> = arrays.into_sheet().numbers(extras::BLOCK)?;
    let mut map = MmapMut::map_anon(bytes.len())?;
    map.copy_from_slice(&bytes);
    Ok(map)
}

impl Drop for GiveBack {
    fn drop(&mut self) {
        // After a fork, another process may have the array too.
        if self.forks_before.is_some() && forks() == self.forks_before {
            self.returns.lock().push(self.name);
        }
    }
}
