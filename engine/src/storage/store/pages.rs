//! Reading redb's trees without redb, whose readers take locks that its writer waits for, and
//! trust every page. The layouts are those of its design document, in version 3 of its format.

use std::ops::Range;

use bytemuck::pod_read_unaligned as read;
use bytes::Bytes;
use xxhash_rust::xxh3::xxh3_128;

use crate::model::{Context, Result, bail};

pub(super) const REDB_HEADER_BYTES: usize = 320;
pub(super) const PAGE_BYTES: usize = 4096;
pub(super) const LEAF: u8 = 1;
pub(super) const BRANCH: u8 = 2;
/// Those of our tables: `u128` keys, and bytes.
pub(super) const BYTES_BY_NUMBER: Widths = Widths { key: Some(size_of::<u128>()), value: None };
const REGION_PAGES: u64 = 1 << 20;
const FLAGS: usize = 9;
const SECOND_SLOT_IS_PRIMARY: u8 = 1;

/// Where a page is, and the checksum that its parent has for it.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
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

/// The trees that list the tables of a commit: ours, and redb's own.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Roots {
    pub user: Option<Page>,
    system: Option<Page>,
}

impl Roots {
    pub fn in_header(header: &[u8; REDB_HEADER_BYTES]) -> Result<Self> {
        let slot = &header[64 + 128 * usize::from(header[FLAGS] & SECOND_SLOT_IS_PRIMARY)..][..128];
        if read::<u128>(&slot[112..]) != xxh3_128(&slot[..112]) {
            bail!(Corrupt, "the file's header is damaged");
        }
        let root = |flag: usize, at: usize| (slot[flag] != 0).then(|| Page::of_root(&slot[at..]));
        Ok(Self { user: root(1, 8), system: root(2, 40) })
    }

    /// Reads every page of redb's own tables, so that a writer follows no damaged pointer.
    pub fn check_system(&self, fetch: &mut Fetch<'_>) -> Result<()> {
        let trees = tables(self.system, fetch)?;
        trees.iter().try_for_each(|tree| read_tree(tree.root, tree.widths, fetch, |_, _| Ok(())))
    }
}

impl Page {
    fn new(number: &[u8], checksum: &[u8]) -> Self {
        let number: u64 = read(number);
        let (order, region) = (number >> 59, (number >> 20) % REGION_PAGES);
        let first = region * REGION_PAGES + (number << order) % REGION_PAGES;
        let offset = (1 + first) * PAGE_BYTES as u64;
        Self { offset, len: PAGE_BYTES << order, checksum: read(checksum) }
    }

    fn of_root(bytes: &[u8]) -> Self {
        Self::new(&bytes[..8], &bytes[8..24])
    }

    pub fn bytes(self) -> Range<u64> {
        self.offset..self.offset + self.len as u64
    }

    pub fn place(self) -> String {
        format!("the page at byte {}", self.offset)
    }

    /// Returns `bytes` if they are this page's.
    pub fn verify(self, bytes: Vec<u8>, widths: Widths) -> Result<Bytes> {
        let count = usize::from(read::<u16>(&bytes[2..4]));
        let used = match (bytes[0], count.checked_sub(1)) {
            (LEAF, Some(last)) => entry(&bytes, widths, last).map(|(_, value)| value.end),
            (BRANCH, Some(last)) => {
                let keys = 8 + 24 * (count + 1);
                item_end(&bytes, widths.key, (keys, keys), last).filter(|&used| used >= keys)
            }
            _ => None,
        };
        if used.and_then(|used| bytes.get(..used)).map(xxh3_128) != Some(self.checksum) {
            bail!(Corrupt, "its checksum does not match, so the file is damaged");
        }
        Ok(bytes.into())
    }
}

/// The children of a verified branch, and the bytes after them, which start with the keys that
/// part them if those have a fixed width.
pub(super) fn children(branch: &[u8]) -> (Vec<Page>, &[u8]) {
    let count = usize::from(read::<u16>(&branch[2..4])) + 1;
    let (checksums, rest) = branch[8..].split_at(16 * count);
    let (numbers, keys) = rest.split_at(8 * count);
    (numbers.chunks(8).zip(checksums.chunks(16)).map(|(n, sum)| Page::new(n, sum)).collect(), keys)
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

/// Gives a page, verified.
pub(super) type Fetch<'a> = dyn FnMut(Page, Widths) -> Result<Bytes> + 'a;

/// Passes a tree's entries to `visit`, in order.
pub(super) fn read_tree(
    root: Option<Page>,
    widths: Widths,
    fetch: &mut Fetch<'_>,
    mut visit: impl FnMut(&[u8], Bytes) -> Result<()>,
) -> Result<()> {
    let (mut waiting, mut seen) = (Vec::from_iter(root), std::collections::HashSet::new());
    while let Some(page) = waiting.pop() {
        // Branches that share their children could make the walk endless.
        if !seen.insert(page.offset) {
            bail!(Corrupt, "{} is listed twice", page.place());
        }
        let node = fetch(page, widths).at(|| page.place())?;
        if node[0] == BRANCH {
            waiting.extend(children(&node).0.into_iter().rev());
            continue;
        }
        for (key, value) in entries(&node, widths).filter(|(_, value)| value.end <= node.len()) {
            visit(key, node.slice(value))?;
        }
    }
    Ok(())
}

pub(super) struct Tree {
    pub name: Vec<u8>,
    pub root: Option<Page>,
    pub widths: Widths,
}

/// The tables that one of the [`Roots`] lists.
pub(super) fn tables(root: Option<Page>, fetch: &mut Fetch<'_>) -> Result<Vec<Tree>> {
    let mut trees = Vec::new();
    read_tree(root, Widths::default(), fetch, |name, definition| {
        let Some(definition) = definition.first_chunk::<52>() else { return Ok(()) };
        let width = |at: usize| {
            (definition[at] != 0).then(|| read::<u32>(&definition[at + 1..at + 5]) as usize)
        };
        trees.push(Tree {
            name: name.into(),
            root: (definition[9] != 0).then(|| Page::of_root(&definition[10..])),
            widths: Widths { key: width(42), value: width(47) },
        });
        Ok(())
    })?;
    Ok(trees)
}
