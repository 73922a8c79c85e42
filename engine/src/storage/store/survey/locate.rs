//! Where each piece is: by redb's trees as far as they verify, and else by looking at every page.

use redb::TableHandle;

use crate::model::{Advance, Error, Result, error};
use crate::storage::store::blob::LARGEST_LEAF;
use crate::storage::store::disk::Disk;
use crate::storage::store::header::Header;
use crate::storage::store::pages::{self, LEAF, Node, PAGE_BYTES, Page, Widths, check_within};
use crate::storage::store::structure::{check_free_space, unless_overtaken};
use crate::storage::store::transaction::{SPARE_PIECES, holds_pieces};

const PIECES: Widths = Widths { key: Some(size_of::<u128>()), value: None };
const SCAN_BYTES: usize = 1 << 20;
/// A cut-off file would otherwise list thousands.
const FAULTS_KEPT: usize = 10;
const HEADER_ATTEMPTS: usize = 100;

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Whereabouts {
    Listed,
    Spare,
    /// In something that looks like a leaf, which may be a free page.
    Found,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub(super) struct Piece {
    pub key: u128,
    pub origin: Whereabouts,
    pub offset: u64,
    pub len: u32,
}

pub(super) struct Locator<'a> {
    disk: &'a Disk,
    len: u64,
    pieces: Vec<Piece>,
    pub faults: Vec<Error>,
    report: Advance<'a>,
}

impl<'a> Locator<'a> {
    pub fn new(disk: &'a Disk, report: Advance<'a>) -> Result<Self> {
        Ok(Self { disk, len: disk.len()?, pieces: Vec::new(), faults: Vec::new(), report })
    }

    fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|fault| self.faults.push(fault)).ok()
    }

    /// Fails only if it is stopped.
    pub fn follow_trees(&mut self) -> Result<()> {
        let disk = self.disk;
        let writable = unless_overtaken(disk, |header| {
            header.check_length(disk.len()?)?;
            check_free_space(disk, &header.roots()?)
        });
        self.note(writable.map_err(|fault| match Header::read(disk) {
            Ok(_) => fault,
            Err(_) => error!(Corrupt, "the file's header is damaged"),
        }));
        // Beside a writer the header may be read while it changes.
        let roots = (0..HEADER_ATTEMPTS).find_map(|_| Header::read(disk).ok()?.roots().ok());
        let Some(roots) = roots else { return Ok(()) };
        self.len = disk.len()?;
        let mut visited = 0;
        for tree in self.note(pages::tables(disk, roots.user)).unwrap_or_default() {
            if !holds_pieces(&tree.name) {
                self.note(pages::read_tree(disk, (tree.root, tree.widths), |_, _| {}));
                continue;
            }
            let is_spare = tree.name == SPARE_PIECES.name().as_bytes();
            let mut stopped = Ok(());
            let walked = pages::walk(disk, tree.root, |page| {
                visited += page.len as u64;
                stopped = (self.report)((visited as f64 / self.len as f64).min(1.0));
                stopped.clone()?;
                let children = self
                    .visit(page, if is_spare { Whereabouts::Spare } else { Whereabouts::Listed });
                Ok(self.note(children).unwrap_or_default())
            });
            stopped?;
            self.note(walked);
        }
        Ok(())
    }

    fn visit(&mut self, page: Page, origin: Whereabouts) -> Result<Vec<Page>> {
        check_within(page, self.len)?;
        // Most of a large leaf is covered by its blobs' checksums, and need not be read twice.
        if page.len > PAGE_BYTES {
            let start = self.disk.read(page.offset, PAGE_BYTES).map_err(|e| e.at(page.place()))?;
            let count = usize::from(u16::from_le_bytes([start[2], start[3]]));
            let is_inside = |(_, value): &(_, std::ops::Range<usize>)| value.end <= page.len;
            let sound = pages::entries(&start, PIECES).filter(is_inside).count();
            if start[0] == LEAF && count > 0 && sound == count {
                self.add_leaf(page.offset, &start, origin);
                return Ok(Vec::new());
            }
        }
        match page.read(self.disk, PIECES) {
            Ok(Node::Branch(children)) => return Ok(children),
            Ok(Node::Leaf(leaf)) => self.add_leaf(page.offset, &leaf, origin),
            Err(fault) => {
                if let Ok(start) = self.disk.read(page.offset, PAGE_BYTES) {
                    self.add_leaf(page.offset, &start, origin);
                }
                return Err(fault);
            }
        }
        Ok(Vec::new())
    }

    fn add_leaf(&mut self, offset: u64, start: &[u8], origin: Whereabouts) {
        for (key, value) in pages::entries(start, PIECES) {
            if (1..=LARGEST_LEAF).contains(&value.len()) && value.end <= 4 * LARGEST_LEAF {
                let (offset, len) = (offset + value.start as u64, value.len() as u32);
                let key = bytemuck::pod_read_unaligned(key);
                self.pieces.push(Piece { key, origin, offset, len });
            }
        }
    }

    fn scan(&mut self) -> Result<()> {
        let end = self.len / PAGE_BYTES as u64 * PAGE_BYTES as u64;
        for start in (0..end).step_by(SCAN_BYTES) {
            (self.report)(start as f64 / end as f64)?;
            let len = SCAN_BYTES.min((end - start) as usize);
            // A bad sector must cost only its own page.
            let block = self.disk.read(start, len).unwrap_or_else(|_| {
                let page = |at| self.disk.read(at, PAGE_BYTES).unwrap_or(vec![0; PAGE_BYTES]);
                (start..start + len as u64).step_by(PAGE_BYTES).flat_map(page).collect()
            });
            let pages = (start..).step_by(PAGE_BYTES).zip(block.chunks(PAGE_BYTES));
            for (offset, page) in pages.filter(|(_, page)| page[0] == LEAF) {
                self.add_leaf(offset, page, Whereabouts::Found);
            }
        }
        Ok(())
    }

    /// Scans the file if there has been any fault. Returns the pieces, sorted, and the faults.
    pub fn finish(mut self) -> Result<(Vec<Piece>, Vec<Error>)> {
        if !self.faults.is_empty() {
            self.scan()?;
        }
        self.pieces
            .sort_unstable_by_key(|piece| (piece.key, piece.offset, piece.len, piece.origin));
        self.pieces.dedup_by_key(|piece| (piece.key, piece.offset, piece.len));
        self.pieces.sort_unstable();
        if let Some(more @ 1..) = self.faults.len().checked_sub(FAULTS_KEPT) {
            self.faults.truncate(FAULTS_KEPT);
            self.faults.push(error!(Corrupt, "{more} more pages are damaged or missing"));
        }
        Ok((self.pieces, self.faults))
    }
}
