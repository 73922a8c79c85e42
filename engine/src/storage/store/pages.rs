//! Reading redb's B-tree pages without redb, which verifies their checksums only all at once and
//! trusts them otherwise. The layouts are those of its design document.

use std::ops::Range;

use bytemuck::pod_read_unaligned as read;
use xxhash_rust::xxh3::xxh3_128;

use super::disk::Disk;
use crate::model::{Context, Result, bail, error};

pub(super) const PAGE_BYTES: usize = 4096;
pub(super) const REGION_PAGES: u64 = 1 << 20;
pub(super) const LEAF: u8 = 1;
pub(super) const BRANCH: u8 = 2;

/// Where a page is, and the checksum that its parent has for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Page {
    pub offset: u64,
    pub len: usize,
    checksum: u128,
}

/// The size of a tree's keys and of its values, where that is fixed.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Widths {
    pub key: Option<usize>,
    pub value: Option<usize>,
}

pub(super) enum Node {
    Branch(Vec<Page>),
    Leaf(Vec<u8>),
}

pub(super) struct Tree {
    pub name: Vec<u8>,
    pub root: Option<Page>,
    pub widths: Widths,
}

impl Page {
    fn new(number: &[u8], checksum: &[u8]) -> Self {
        let number: u64 = read(number);
        let (order, region) = (number >> 59, (number >> 20) % REGION_PAGES);
        let first = region * REGION_PAGES + (number << order) % REGION_PAGES;
        let offset = (1 + first) * PAGE_BYTES as u64;
        Self { offset, len: PAGE_BYTES << order, checksum: read(checksum) }
    }

    pub fn of_root(bytes: &[u8]) -> Self {
        Self::new(&bytes[..8], &bytes[8..24])
    }

    /// The pages of a list that starts with their count.
    pub fn listed(list: &[u8]) -> impl Iterator<Item = Self> {
        let (count, numbers) = list.split_first_chunk().unwrap_or((&[0; 2], &[]));
        let numbers = numbers.chunks_exact(8).take(u16::from_le_bytes(*count).into());
        numbers.map(|number| Self::new(number, &[0; 16]))
    }

    pub fn end(self) -> u64 {
        self.offset + self.len as u64
    }

    pub fn place(self) -> String {
        format!("the page at byte {}", self.offset)
    }

    /// The page must lie within the file, since its length decides an allocation.
    pub fn read(self, disk: &Disk, widths: Widths) -> Result<Node> {
        let bytes = disk.read(self.offset, self.len).at(|| self.place())?;
        let count = usize::from(read::<u16>(&bytes[2..4]));
        let used = match (bytes[0], count.checked_sub(1)) {
            (LEAF, Some(last)) => entry(&bytes, widths, last).map(|(_, value)| value.end),
            (BRANCH, Some(last)) => {
                let keys = 8 + 24 * (count + 1);
                let used = item_end(&bytes, widths.key, (keys, keys), last);
                used.filter(|&used| used >= keys)
            }
            _ => None,
        };
        if used.and_then(|used| bytes.get(..used)).map(xxh3_128) != Some(self.checksum) {
            bail!(Corrupt, "{} is damaged: its checksum does not match", self.place());
        }
        if bytes[0] == LEAF {
            return Ok(Node::Leaf(bytes));
        }
        let (checksums, numbers) = bytes[8..].split_at(16 * (count + 1));
        let children = numbers.chunks(8).zip(checksums.chunks(16));
        Ok(Node::Branch(children.map(|(number, checksum)| Self::new(number, checksum)).collect()))
    }
}

/// Items have a fixed `width` and follow one another from `start`, or have their ends listed at `ends`.
fn item_end(
    page: &[u8],
    width: Option<usize>,
    (start, ends): (usize, usize),
    index: usize,
) -> Option<usize> {
    match width {
        Some(width) => Some(start + width * (index + 1)),
        None => Some(u32::from_le_bytes(*page.get(ends + 4 * index..)?.first_chunk()?) as usize),
    }
}

/// Where the key and the value of a leaf's entry are, by its header. They may lie beyond `leaf`.
fn entry(leaf: &[u8], widths: Widths, index: usize) -> Option<(Range<usize>, Range<usize>)> {
    let count = usize::from(read::<u16>(&leaf[2..4]));
    let listed = |width: Option<usize>| if width.is_none() { 4 * count } else { 0 };
    let value_ends = 4 + listed(widths.key);
    let keys = (value_ends + listed(widths.value), 4);
    let values = (item_end(leaf, widths.key, keys, count - 1)?, value_ends);
    let range = |width, items: (usize, usize)| {
        let start = if index == 0 { items.0 } else { item_end(leaf, width, items, index - 1)? };
        Some(start..item_end(leaf, width, items, index)?).filter(|range| range.start <= range.end)
    };
    Some((range(widths.key, keys)?, range(widths.value, values)?))
}

/// The keys in the start of a leaf, with where their values are. Malformed entries are left out.
pub(super) fn entries(leaf: &[u8], widths: Widths) -> impl Iterator<Item = (&[u8], Range<usize>)> {
    let count = usize::from(read::<u16>(&leaf[2..4])).min(leaf.len());
    let all = (0..count).filter_map(move |index| entry(leaf, widths, index));
    all.filter_map(|(key, value)| Some((leaf.get(key)?, value)))
}

/// Visits pages from `root` down, and goes on to those that `visit` returns.
pub(super) fn walk(
    disk: &Disk,
    root: Option<Page>,
    mut visit: impl FnMut(Page) -> Result<Vec<Page>>,
) -> Result<()> {
    let (mut waiting, mut unvisited) = (Vec::from_iter(root), 2 * disk.len()?.max(1 << 20));
    while let Some(page) = waiting.pop() {
        // Branches that share their children could make the walk endless.
        unvisited = (unvisited.checked_sub(1024))
            .ok_or_else(|| error!(Corrupt, "the file lists more pages than it has"))?;
        waiting.extend(visit(page)?.into_iter().rev());
    }
    Ok(())
}

pub(super) fn check_within(page: Page, len: u64) -> Result<()> {
    if page.end() > len {
        bail!(Corrupt, "the file is cut off: it has {len} bytes, and needs {}", page.place());
    }
    Ok(())
}

/// Verifies every page of a tree, and passes its entries to `visit`.
pub(super) fn read_tree(
    disk: &Disk,
    (root, widths): (Option<Page>, Widths),
    mut visit: impl FnMut(&[u8], &[u8]),
) -> Result<()> {
    let len = disk.len()?;
    walk(disk, root, |page| {
        match check_within(page, len).and_then(|()| page.read(disk, widths))? {
            Node::Branch(children) => Ok(children),
            Node::Leaf(leaf) => {
                entries(&leaf, widths)
                    .for_each(|(key, at)| visit(key, leaf.get(at).unwrap_or(&[])));
                Ok(Vec::new())
            }
        }
    })
}

/// The tables that a root of the header lists.
pub(super) fn tables(disk: &Disk, root: Option<Page>) -> Result<Vec<Tree>> {
    let mut trees = Vec::new();
    read_tree(disk, (root, Widths::default()), |name, definition| {
        let Some(definition) = definition.first_chunk::<52>() else { return };
        let width = |at: usize| {
            (definition[at] != 0).then(|| read::<u32>(&definition[at + 1..at + 5]) as usize)
        };
        trees.push(Tree {
            name: name.into(),
            root: (definition[9] != 0).then(|| Page::of_root(&definition[10..])),
            widths: Widths { key: width(42), value: width(47) },
        });
    })?;
    Ok(trees)
}
