//! The files of a Zarr store, in a folder or a ZIP, by their keys.

use std::collections::BTreeMap;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use engine::model::limits::{MAX_SOURCE_CHUNK_BYTES, MAX_SOURCE_METADATA_BYTES};
use engine::model::{Context, Error, Result, bail, memory};
use serde_json::Value as Json;
use walkdir::WalkDir;
use zarrs::storage::byte_range::{ByteRange, ByteRangeIterator};
use zarrs::storage::{MaybeBytesIterator, ReadableStorageTraits, StorageError, StoreKey};

use super::{V2_ARRAY, V2_GROUP, V3_NODE, split};
use crate::containers::zip::{self, ZipMember};
use crate::containers::{json, open_file, text};
use crate::errors::unreadable;

enum Stored {
    File(PathBuf),
    /// With whether its checksum has been found right.
    Member(ZipMember, AtomicBool),
}

impl Stored {
    fn len(&self) -> Result<u64> {
        match self {
            Self::File(path) => Ok(path.metadata()?.len()),
            Self::Member(member, _) => Ok(member.bytes),
        }
    }

    fn read(&self, range: ByteRange, most_bytes: u64) -> Result<Vec<u8>> {
        let whole = self.len()?;
        let (start, len) = match range {
            ByteRange::FromStart(start, len) => (start, len.unwrap_or(whole.saturating_sub(start))),
            ByteRange::Suffix(len) => (whole.saturating_sub(len), len),
        };
        if start.saturating_add(len) > whole {
            bail!(
                InvalidInput,
                "it is cut off or damaged: its index reaches past its {whole} bytes"
            );
        }
        if len > most_bytes {
            bail!(InvalidInput, "it has {len} bytes, where there can be {most_bytes}");
        }
        let mut bytes = memory::zeroed(len as usize)?;
        let mut fill = |from: &mut dyn Read| {
            from.read_exact(&mut bytes).map_err(|cause| unreadable("ZIP", &cause))
        };
        match self {
            Self::File(path) => {
                let mut file = open_file(path)?;
                file.seek(SeekFrom::Start(start))?;
                file.read_exact(&mut bytes)?;
            }
            Self::Member(member, _) if len == whole => {
                let mut stream = member.open()?;
                fill(&mut stream)?;
                member.finish(&mut stream)?;
            }
            Self::Member(member, is_checked) => {
                if !is_checked.load(Ordering::Relaxed) {
                    member.finish(&mut member.open()?)?;
                    is_checked.store(true, Ordering::Relaxed);
                }
                fill(&mut member.stored_from(start)?)?;
            }
        }
        Ok(bytes)
    }
}

pub(super) struct Store(BTreeMap<String, Stored>);

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_dir() { Self::of_folder(path) } else { Self::of_zip(path) }
    }

    fn of_folder(path: &Path) -> Result<Self> {
        let mut files = BTreeMap::new();
        for entry in WalkDir::new(path).follow_links(true) {
            let entry = entry.map_err(io::Error::from)?;
            if entry.file_type().is_file() {
                let levels = entry.path().strip_prefix(path).unwrap_or(entry.path()).iter();
                let levels: Vec<&[u8]> = levels.map(|level| level.as_encoded_bytes()).collect();
                let key = text::checked(&levels.join(&b'/'), || "a file's name")?.to_owned();
                files.insert(key, Stored::File(entry.into_path()));
            }
        }
        Ok(Self(files))
    }

    fn of_zip(path: &Path) -> Result<Self> {
        let members = zip::members(path, "Zarr")?;
        // A folder that was zipped by hand has its own name in front of every key.
        let roots = members.iter().map(|member| (&member.0, split(&member.0).1));
        let roots = roots.filter(|(_, file)| [V2_GROUP, V3_NODE].contains(file));
        let roots = roots.filter_map(|(key, file)| key.strip_suffix(file));
        let root = roots.min_by_key(|root| root.len()).unwrap_or_default().to_owned();
        let stored = |(key, member): (String, _)| {
            let key = key.strip_prefix(&root).filter(|key| !key.ends_with('/'))?;
            Some((key.into(), Stored::Member(member, false.into())))
        };
        Ok(Self(members.into_iter().filter_map(stored).collect()))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.0.values().filter_map(|stored| match stored {
            Stored::File(path) => Some(&**path),
            Stored::Member(..) => None,
        })
    }
}

/// The files of one array or group.
pub(super) struct Folder {
    store: Arc<Store>,
    prefix: String,
}

impl Folder {
    pub fn new(store: &Arc<Store>, name: &str) -> Self {
        let prefix = if name.is_empty() { String::new() } else { format!("{name}/") };
        Self { store: store.clone(), prefix }
    }

    fn entries(&self) -> impl Iterator<Item = (&str, &Stored)> {
        let later = self.store.0.range(self.prefix.clone()..);
        later.map_while(|(key, stored)| Some((key.strip_prefix(&self.prefix)?, stored)))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries().map(|entry| entry.0)
    }

    /// Whether a part of any of its files can be read without all that is before it.
    pub fn can_seek(&self) -> bool {
        self.entries().all(|entry| !matches!(entry.1, Stored::Member(m, _) if !m.is_stored()))
    }

    fn stored(&self, key: &str) -> Option<&Stored> {
        self.store.0.get(&format!("{}{key}", self.prefix))
    }

    pub fn read(&self, key: &str, most_bytes: u64) -> Result<Option<Vec<u8>>> {
        self.stored(key).map(|stored| stored.read(ByteRange::new(..), most_bytes)).transpose()
    }

    pub fn json(&self, key: &str) -> Result<Option<Json>> {
        let parse = |bytes: Vec<u8>| {
            text::checked(&bytes, || "it")?;
            // Only attributes may have a bare NaN. As a fill value it would come as null, or zero.
            match key {
                V2_ARRAY => serde_json::from_slice(&bytes).map_err(|e| unreadable("JSON", &e)),
                _ => json::parse(&bytes),
            }
        };
        let bytes = self.read(key, MAX_SOURCE_METADATA_BYTES);
        bytes.and_then(|bytes| bytes.map(parse).transpose()).at(|| key)
    }
}

fn carried(error: Error) -> StorageError {
    StorageError::IOError(io::Error::other(error).into())
}

/// The library reads shards through this.
impl ReadableStorageTraits for Folder {
    fn get_partial_many<'a>(
        &'a self,
        key: &StoreKey,
        ranges: ByteRangeIterator<'a>,
    ) -> Result<MaybeBytesIterator<'a>, StorageError> {
        let Some(stored) = self.stored(key.as_str()) else { return Ok(None) };
        let read = |range| stored.read(range, MAX_SOURCE_CHUNK_BYTES);
        Ok(Some(Box::new(ranges.map(move |range| read(range).map(Into::into).map_err(carried)))))
    }

    fn size_key(&self, key: &StoreKey) -> Result<Option<u64>, StorageError> {
        self.stored(key.as_str()).map(Stored::len).transpose().map_err(carried)
    }

    fn supports_get_partial(&self) -> bool {
        true
    }
}
