//! The check at every open of all pages that hold pointers, which is about a thousandth of a file.
//!
//! Following a damaged pointer, redb could loop, ask for gigabytes, or find an older commit's
//! page. Going by a damaged record of free space, it would write over live steps.

use super::disk::Disk;
use super::header::{Header, Roots};
use super::pages::{self, BRANCH, LEAF, Node, PAGE_BYTES, Page, Tree, check_within};
use super::transaction::holds_pieces;
use crate::model::Result;

/// Checks what a reader relies on, and what a writer does if the disk is writable.
pub(super) fn check(disk: &Disk) -> Result<()> {
    unless_overtaken(disk, |header| {
        header.check_length(disk.len()?)?;
        let roots = header.roots()?;
        if disk.is_writable {
            check_free_space(disk, &roots)?;
        }
        visit_pages(disk, &roots, |_| {})
    })
}

/// Runs `check` without a lock. A commit's pages stay until the header has moved on, so a failure
/// counts only if it has not; if it has, there is a writer, which has checked the file itself.
pub(super) fn unless_overtaken(disk: &Disk, check: impl Fn(&Header) -> Result<()>) -> Result<()> {
    let header = Header::read(disk)?;
    check(&header).or_else(|cause| if Header::read(disk)? == header { Err(cause) } else { Ok(()) })
}

pub(super) fn check_free_space(disk: &Disk, roots: &Roots) -> Result<()> {
    let (len, mut within) = (disk.len()?, Ok(()));
    for Tree { name, root, widths } in pages::tables(disk, roots.system)? {
        pages::read_tree(disk, (root, widths), |_, list| {
            // Pages that wait to be freed are all that shows a crashed file's unused end to be cut off.
            if name.ends_with(b"_pages_unreachable") && within.is_ok() {
                within = Page::listed(list).try_for_each(|page| check_within(page, len));
            }
        })?;
    }
    within
}

/// Passes every page of pieces to `visit`. Their leaves are not read: blobs have checksums.
pub(super) fn visit_pages(disk: &Disk, roots: &Roots, mut visit: impl FnMut(Page)) -> Result<()> {
    let len = disk.len()?;
    for Tree { name, root, widths } in pages::tables(disk, roots.user)? {
        if !holds_pieces(&name) {
            pages::read_tree(disk, (root, widths), |_, _| {})?;
            continue;
        }
        let mut note = |page| check_within(page, len).map(|()| visit(page));
        root.map(&mut note).transpose()?;
        pages::walk(disk, branches(disk, Vec::from_iter(root))?.pop(), |page| {
            let Node::Branch(children) = page.read(disk, widths)? else { return Ok(Vec::new()) };
            children.iter().try_for_each(|&child| note(child))?;
            branches(disk, children)
        })?;
    }
    Ok(())
}

/// Those of `siblings` that redb would take for branches. If one is a leaf, all are.
fn branches(disk: &Disk, siblings: Vec<Page>) -> Result<Vec<Page>> {
    let mut branches = Vec::new();
    for page in siblings {
        match if page.len > PAGE_BYTES { LEAF } else { disk.read(page.offset, 1)?[0] } {
            LEAF if branches.is_empty() => break,
            BRANCH => branches.push(page),
            _ => {}
        }
    }
    Ok(branches)
}
