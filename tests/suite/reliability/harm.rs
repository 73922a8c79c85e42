//! Damage to a file of either format. Left to chance, nearly all of it would meet the middle of a
//! chunk, so it is aimed.

use std::collections::BTreeSet;
use std::ops::Range;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, RngExt};
use replaydb::{ErrorKind, Findings, Result};

const PAGE: usize = 4096;
const BLOB_MARKER: &[u8] = b"\xb1ob";
const BLOB_HEADER: usize = 40;
/// The bit of a blob's encoding which says that a listing comes first.
const LISTED: u8 = 8;

pub struct Target {
    pub bytes: Vec<u8>,
    /// The places of each kind of structure that the file has.
    aims: Vec<Vec<Range<usize>>>,
}

impl Target {
    pub fn new(bytes: Vec<u8>) -> Self {
        let is_format_1 = bytes.starts_with(b"redb");
        let first_page = match is_format_1 {
            true => vec![9..10, 0..32, 0..576],
            false => vec![0..9, 1024..1616, 2560..3152],
        };
        let pages = || (0..).step_by(PAGE).zip(bytes.chunks(PAGE));
        let used = pages().filter(|(_, page)| page.iter().any(|&byte| byte != 0));
        let nodes = pages().filter(|(_, page)| matches!(page, [1 | 2, 0, ..]));
        let words = || (0..).step_by(8).zip(bytes.as_chunks::<8>().0);
        let blobs = words().filter(|(_, word)| word.starts_with(BLOB_MARKER));
        let blobs = BTreeSet::from_iter(blobs.map(|(at, _)| at));
        let slots = words().filter(|(_, w)| blobs.contains(&(usize::from_le_bytes(**w) >> 8)));
        let listed = blobs.iter().filter(|&&at| bytes[at + BLOB_MARKER.len()] & LISTED != 0);
        let mut aims = vec![
            first_page,
            nodes.flat_map(|(at, _)| [at..at + 48, at..at + 600]).collect(),
            used.map(|(at, page)| at..at + page.len()).collect(),
            blobs.iter().map(|&at| at..at + BLOB_HEADER).collect(),
            slots.map(|(at, _)| at..at + 8).collect(),
            listed.map(|at| at + BLOB_HEADER..at + BLOB_HEADER + 240).collect(),
        ];
        aims.retain(|places| !places.is_empty());
        assert!(is_format_1 || aims.len() >= 5, "the layout is not the one that is aimed at");
        aims.push(aims[2].clone());
        Self { bytes, aims }
    }

    fn place(&self, random: &mut StdRng) -> usize {
        let place = self.aims.choose(random).unwrap().choose(random).unwrap();
        random.random_range(place.clone()).min(self.bytes.len() - 1)
    }

    /// The kind of damage, and the file with it.
    pub fn damage(&self, random: &mut StdRng) -> (&'static str, Vec<u8>) {
        let (mut bytes, at) = (self.bytes.clone(), self.place(random));
        let kind = *["bit", "bit", "bit", "bits", "zeros", "noise", "cut"].choose(random).unwrap();
        let span = *[512, PAGE, 16 * PAGE].choose(random).unwrap();
        let span = at / span * span..bytes.len().min(at / span * span + span);
        match kind {
            "bit" => bytes[at] ^= 1 << random.random_range(0..8),
            "bits" => {
                (0..20).for_each(|_| bytes[self.place(random)] ^= 1 << random.random_range(0..8))
            }
            "zeros" => bytes[span].fill(0),
            "noise" => random.fill_bytes(&mut bytes[span]),
            _ => bytes.truncate(
                [at, span.start, random.random_range(at..bytes.len()) / PAGE * PAGE]
                    [random.random_range(0..3)],
            ),
        }
        (kind, bytes)
    }
}

/// The result, unless it is an error that says that `damaged.replay` is damaged.
pub fn unless_damaged<T>(result: Result<T>) -> Option<T> {
    let error = match result {
        Ok(result) => return Some(result),
        Err(error) => error,
    };
    let is_foreign = error.to_string().contains("not a replaydb database");
    assert!(error.kind() == ErrorKind::Corrupt || is_foreign, "{:?}: {error}", error.kind());
    assert!(error.to_string().contains("damaged.replay"), "{error}");
    None
}

fn says(findings: &Findings, sign: &str) -> bool {
    findings.damage.iter().flat_map(|damage| &damage.causes).any(|cause| cause.contains(sign))
}

/// Whether what is left is of an earlier commit than the last.
pub fn has_gone_back(findings: &Findings) -> bool {
    says(findings, "only commit")
}

/// Whether both copies of something are gone, so that more than whole episodes may be lost.
pub fn is_deep(findings: &Findings) -> bool {
    let signs = ["episode log", "first written", "all its steps", "checkpoint number"];
    has_gone_back(findings) || signs.iter().any(|sign| says(findings, sign))
}
