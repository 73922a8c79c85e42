//! A file on a server, for a reader that seeks in it, or for a library that needs it on disk.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use engine::model::{Context, Result};
use xxhash_rust::xxh3::xxh3_64;

use super::folder::{make_placeholder, unwritable};
use super::mirror::Mirror;

/// A download is synced at multiples of this, and goes on from the last one that it has passed.
const SYNC_BYTES: u64 = 16 << 20;

#[derive(Clone)]
pub(crate) struct FetchedFile {
    mirror: Arc<Mirror>,
    number: usize,
    position: u64,
    /// The piece that was read last, and where it starts.
    piece: (u64, Bytes),
}

impl FetchedFile {
    /// `None` for a file whose bytes are on this machine.
    pub fn open(path: &Path) -> Option<Self> {
        let (mirror, number) = Mirror::find(path)?;
        Some(Self { mirror, number, position: 0, piece: Default::default() })
    }

    pub fn size(&self) -> u64 {
        self.mirror.files[self.number].entry.size
    }

    /// It stands for a hash of the content, and takes no fetching.
    pub fn fingerprint(&self) -> u128 {
        self.mirror.files[self.number].fingerprint()
    }

    /// Some of the `wanted` bytes from the position on, or more; none at the end.
    fn next_bytes(&mut self, wanted: u64) -> Result<&[u8]> {
        let (at, size) = (self.position, self.size());
        if at >= size || wanted == 0 {
            return Ok(&[]);
        }
        if !(self.piece.0..self.piece.0 + self.piece.1.len() as u64).contains(&at) {
            self.piece = self.mirror.read(self.number, at..size.min(at.saturating_add(wanted)))?;
        }
        Ok(&self.piece.1[(at - self.piece.0) as usize..])
    }

    /// Puts the content in the place of the placeholder.
    fn download(&mut self) -> Result<()> {
        let (mirror, size) = (self.mirror.clone(), self.size());
        let (path, download) = (&mirror.files[self.number].path, download_of(&mirror, self.number));
        let on_disk = |done: io::Result<()>| done.map_err(unwritable).at(|| path.display());
        let file = File::options().create(true).append(true).open(&download);
        let mut file = file.map_err(unwritable).at(|| path.display())?;
        self.position =
            file.metadata()?.len().min(size).saturating_sub(1) / SYNC_BYTES * SYNC_BYTES;
        on_disk(file.set_len(self.position))?;
        mirror.awaited_bytes[1].fetch_add(size - self.position, Relaxed);
        while self.position < size {
            let room = SYNC_BYTES - self.position % SYNC_BYTES;
            let bytes = self.next_bytes(size)?;
            let len = room.min(bytes.len() as u64);
            on_disk(file.write_all(&bytes[..len as usize]))?;
            if len == room {
                on_disk(file.sync_data())?;
            }
            self.position += len;
            mirror.awaited_bytes[1].fetch_sub(len, Relaxed);
        }
        self.piece = Default::default();
        let link = download.with_extension("new");
        on_disk(fs::hard_link(&download, &link).and_then(|()| fs::rename(&link, path)))
    }
}

impl Read for FetchedFile {
    fn read(&mut self, out: &mut [u8]) -> io::Result<usize> {
        let len = self.next_bytes(out.len() as u64).map_err(io::Error::other)?.read(out)?;
        self.position += len as u64;
        Ok(len)
    }
}

impl Seek for FetchedFile {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(distance) => self.position.checked_add_signed(distance),
            SeekFrom::End(distance) => self.size().checked_add_signed(distance),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}

/// It has the same name in a later import of the same version.
pub(super) fn download_of(mirror: &Mirror, number: usize) -> PathBuf {
    let file = &mirror.files[number];
    let place = file.path.strip_prefix(&mirror.folder).unwrap_or(&file.path);
    let place = xxh3_64(place.as_os_str().as_encoded_bytes());
    mirror.folder.join(format!("{:032x}{place:016x}", file.fingerprint()))
}

/// While this lasts, a file's content is at its path.
pub(crate) struct OnDisk(Option<FetchedFile>);

impl OnDisk {
    pub fn new(path: &Path) -> Result<Self> {
        let Some(mut file) = FetchedFile::open(path) else { return Ok(Self(None)) };
        let mirror = file.mirror.clone();
        let mut holders = mirror.holders[file.number].lock();
        if *holders == 0 {
            file.download().map_err(|error| mirror.fail(error))?;
        }
        *holders += 1;
        Ok(Self(Some(file)))
    }
}

impl Drop for OnDisk {
    fn drop(&mut self) {
        let Some(file @ FetchedFile { mirror, number, .. }) = &self.0 else { return };
        let mut holders = mirror.holders[*number].lock();
        *holders -= 1;
        if *holders == 0 {
            let download = download_of(mirror, *number);
            let (empty, path) = (download.with_extension("new"), &mirror.files[*number].path);
            // If this fails, the content only stays until the import ends.
            let _ = make_placeholder(&empty, file.size())
                .and_then(|()| fs::rename(&empty, path))
                .and_then(|()| fs::remove_file(&download));
        }
    }
}
