//! Finding a blob in a file of format 1, where it lies in pieces in redb's trees.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use bytemuck::pod_read_unaligned as read;
use bytes::Bytes;
use parking_lot::RwLock;

use super::records::RootRecord;
use crate::model::{Context, Result, bail, error};
use crate::storage::store::blob::{Blob, BlobKey};
use crate::storage::store::contents::Contents;
use crate::storage::store::disk::Disk;
use crate::storage::store::head::{FirstPage, Head, check_format};
use crate::storage::store::pages::{self, BRANCH, BYTES_BY_NUMBER, LEAF, PAGE_BYTES, Page, Roots};
use crate::storage::store::records::root_key;
use crate::storage::store::snapshot::decode;

const REDB_MAGIC: &[u8] = b"redb\x1a\x0a\xa9\x0d\x0a";
/// Copies of the last commit's number and its complement, which show a header that leads to an
/// earlier one.
const WITNESS: Range<usize> = 512..576;
const BLOB_HEADER_BYTES: usize = 16;
const BLOB_VERSION: u8 = 1;
const LARGEST_LEAF: usize = 4 << 20;
const DEEPEST_TREE: usize = 32;
const SCAN_BYTES: u64 = 1 << 20;
/// How many of the copies of each later piece a search tries.
const COPIES_TRIED: usize = 8;

pub(in crate::storage::store) struct Trees {
    disk: Arc<Disk>,
    len: u64,
    pub commit: u64,
    /// Those of the small pieces, of the large ones, and of the spare ones.
    roots: [Option<Page>; 3],
    branches: RwLock<HashMap<Page, Bytes>>,
    /// Each piece in anything that looks like a leaf, by key, once a search has needed them.
    found: OnceLock<Vec<(u128, Range<u64>)>>,
}

pub(in crate::storage::store) fn is_format_1(first_page: &FirstPage) -> bool {
    first_page.0.starts_with(REDB_MAGIC)
}

pub(in crate::storage::store) fn contents(disk: &Arc<Disk>, page: &FirstPage) -> Result<Contents> {
    let trees = Trees::read(disk, page, disk.len()?)?;
    let witness = Trees::witness(page);
    if trees.commit < witness {
        let commit = trees.commit;
        bail!(Corrupt, "the file's header is damaged: it leads to commit {commit} of {witness}");
    }
    Ok(trees.into_contents(page))
}

fn piece_key(key: BlobKey, piece: u16) -> u128 {
    u128::from(key.series) << 80 | u128::from(key.index) << 16 | u128::from(piece)
}

impl Trees {
    /// Trees that list nothing, for a file whose own are damaged.
    pub fn unlisted(disk: &Arc<Disk>, len: u64) -> Self {
        let (commit, roots, branches, found) = Default::default();
        Self { disk: disk.clone(), len, commit, roots, branches, found }
    }

    pub fn read(disk: &Arc<Disk>, first_page: &FirstPage, len: u64) -> Result<Self> {
        let Some(header) = first_page.0.first_chunk() else {
            bail!(Corrupt, "the file is cut off")
        };
        let (mut trees, mut entries) = (Self::unlisted(disk, len), HashMap::new());
        let fetch = &mut |page: Page, widths| page.verify(trees.page(page)?, widths);
        let mut roots = [None; 3];
        for tree in pages::tables(Roots::in_header(header)?.user, fetch)? {
            let names = [&b"small"[..], b"large", b"spare"];
            if let Some(position) = names.iter().position(|name| *name == tree.name) {
                roots[position] = tree.root;
            } else if tree.name == b"replaydb" {
                pages::read_tree(tree.root, tree.widths, fetch, |key, value| {
                    entries.insert(key.to_vec(), bytemuck::try_pod_read_unaligned(&value).ok());
                    Ok(())
                })?;
            }
        }
        let [Some(version), Some(features), Some(commit)] =
            [0, 1, 2].map(|entry| entries.get(&[entry][..]).copied().flatten())
        else {
            bail!(InvalidInput, "not a replaydb database, but another program's redb file");
        };
        // Damage that leads to an earlier commit's pages could pass for a newer format.
        if commit >= Self::witness(first_page) {
            check_format(version, 1, features)?;
        }
        (trees.commit, trees.roots) = (commit, roots);
        Ok(trees)
    }

    pub fn into_contents(self, first_page: &FirstPage) -> Contents {
        let mut head = Head::default();
        (head.commit, head.format_1_len) = (self.commit, self.len);
        // redb has the length that it expects only in a file that was closed.
        if let Some([.., flags, _, _]) = first_page.0.first_chunk::<12>()
            && let (0, Some(counts)) = (flags & 2, first_page.0.get(24..32))
        {
            let [regions, trailing] = read::<[u32; 2]>(counts).map(u64::from);
            head.len = (1 + (regions << 20) + trailing).saturating_mul(PAGE_BYTES as u64);
        }
        head.len = head.len.max(self.len);
        let empty = Contents::empty(&self.disk, head);
        Contents { format_1: Some(self.into()), ..empty }
    }

    /// A commit that the file is known to have reached, or 0.
    pub fn witness(first_page: &FirstPage) -> u64 {
        let copies = first_page.0.get(WITNESS).unwrap_or_default().chunks(16).map(read::<[u64; 2]>);
        copies.filter(|[commit, inverse]| *inverse == !commit).map(|c| c[0]).max().unwrap_or(0)
    }

    fn page(&self, page: Page) -> Result<Vec<u8>> {
        if page.bytes().end > self.len {
            bail!(Corrupt, "the file is cut off: it has {} bytes", self.len);
        }
        self.disk.read(page.offset, page.len)
    }

    /// The leaf that would have a piece. It is not verified, since blobs have checksums.
    fn leaf(&self, root: Page, key: u128) -> Result<(Page, Vec<u8>)> {
        let mut page = root;
        for _ in 0..DEEPEST_TREE {
            let known = self.branches.read().get(&page).cloned();
            let branch = match known {
                Some(branch) => branch,
                None => match self.page(page).at(|| page.place())? {
                    leaf if leaf[0] != BRANCH => return Ok((page, leaf)),
                    bytes => page.verify(bytes, BYTES_BY_NUMBER).at(|| page.place())?,
                },
            };
            let (children, keys) = pages::children(&branch);
            let keys = &keys.as_chunks().0[..children.len() - 1];
            let child = children[keys.partition_point(|last| u128::from_le_bytes(*last) < key)];
            self.branches.write().insert(std::mem::replace(&mut page, child), branch);
        }
        bail!(Corrupt, "its tree has no end")
    }

    /// A piece, and the bytes of the file that only it uses.
    fn piece(&self, key: u128, is_spare: bool) -> Result<(Vec<u8>, Range<u64>)> {
        let mut failure = error!(Corrupt, "it is missing from the file");
        for &root in (if is_spare { &self.roots[2..] } else { &self.roots[..2] }).iter().flatten() {
            let (page, leaf) = match self.leaf(root, key) {
                Ok(found) => found,
                Err(cause) => {
                    failure = cause;
                    continue;
                }
            };
            let entries: Vec<_> = pages::entries(&leaf, BYTES_BY_NUMBER).collect();
            let found = entries.iter().find(|entry| entry.0 == key.to_le_bytes());
            if let Some(value) = found.and_then(|entry| leaf.get(entry.1.clone())) {
                return Ok((value.into(), if entries.len() == 1 { page.bytes() } else { 0..0 }));
            }
        }
        Err(failure)
    }

    pub fn copy(&self, key: BlobKey, is_spare: bool) -> Result<Blob<'static>> {
        join(key, |piece| Ok(self.piece(piece_key(key, piece), is_spare)?.0))
    }

    /// The first copy of a blob, and the leaves that have nothing else.
    pub(super) fn blob_and_leaves(&self, key: BlobKey) -> Result<(Blob<'static>, Vec<Range<u64>>)> {
        let mut leaves = Vec::new();
        let blob = join(key, |piece| {
            let (bytes, leaf) = self.piece(piece_key(key, piece), false)?;
            leaves.push(leaf);
            Ok(bytes)
        });
        Ok((blob?, leaves))
    }

    /// Every sound blob of this key that can be put together from pieces anywhere in the file.
    pub fn search(&self, key: BlobKey) -> impl Iterator<Item = Blob<'static>> {
        let all = self.found.get_or_init(|| self.scan());
        let copies = move |piece| {
            let (key, all) = (piece_key(key, piece), &all[..]);
            &all[all.partition_point(|found| found.0 < key)
                ..all.partition_point(|found| found.0 <= key)]
        };
        copies(0).iter().filter_map(move |first| {
            let attempt = |nth: usize| {
                join(key, |piece| {
                    let later = copies(piece).iter().cycle().nth(nth);
                    let chosen = if piece == 0 { Some(first) } else { later };
                    let (_, bytes) = chosen.ok_or_else(|| error!(Corrupt, "a piece is missing"))?;
                    self.disk.read(bytes.start, (bytes.end - bytes.start) as usize)
                })
            };
            (0..COPIES_TRIED).find_map(|nth| attempt(nth).ok())
        })
    }

    /// Each root in the file, after its commit.
    pub fn roots(&self) -> impl Iterator<Item = (u64, Blob<'static>)> {
        self.search(root_key(0))
            .filter_map(|blob| Some((decode::<RootRecord>(&blob).ok()?.commit, blob)))
    }

    fn scan(&self) -> Vec<(u128, Range<u64>)> {
        let mut found = Vec::new();
        for start in (0..self.len).step_by(SCAN_BYTES as usize) {
            let block = self.disk.read_leniently(start..start + SCAN_BYTES).unwrap_or_default();
            let pages = (start..).step_by(PAGE_BYTES).zip(block.chunks_exact(PAGE_BYTES));
            for (offset, page) in pages.filter(|(_, page)| page[0] == LEAF) {
                let entries = pages::entries(page, BYTES_BY_NUMBER);
                for (key, value) in entries.filter(|(_, v)| !v.is_empty() && v.end <= LARGEST_LEAF)
                {
                    found.push((read(key), offset + value.start as u64..offset + value.end as u64));
                }
            }
        }
        found.sort_by_key(|piece| piece.0);
        found
    }
}

/// The first piece starts with the version, the encoding, the count of pieces, the decoded length
/// and the checksum.
fn join(key: BlobKey, mut piece: impl FnMut(u16) -> Result<Vec<u8>>) -> Result<Blob<'static>> {
    let mut content = piece(0)?;
    let Some(&header @ [BLOB_VERSION, ..]) = content.first_chunk::<BLOB_HEADER_BYTES>() else {
        bail!(Corrupt, "its header is damaged");
    };
    content.drain(..BLOB_HEADER_BYTES);
    for number in 1..read(&header[2..4]) {
        content.append(&mut piece(number)?);
    }
    Blob::new(key, header[1], read::<u32>(&header[4..8]) as usize, content.into())?
        .matching(read(&header[8..]))
}
