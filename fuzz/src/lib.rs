//! The fuzz targets. Each may return an error, and must not panic, abort or hang.

use std::error::Error;
use std::fs::File;
use std::io::{Seek, SeekFrom, Write};
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use replaydb::{
    Database, Import, OpenOptions, RecoveryOptions, SamplerOptions, Strategy, Table, testing,
};

pub type Outcome = Result<(), Box<dyn Error>>;

const PAGE: usize = 4096;

/// One of each format.
static FIXTURES: LazyLock<[Vec<u8>; 2]> = LazyLock::new(|| {
    let packed: [&[u8]; 2] = [
        include_bytes!("../../tests/fixtures/format-1.zst"),
        include_bytes!("../../tests/fixtures/format-2.zst"),
    ];
    packed.map(|bytes| zstd::decode_all(bytes).unwrap_or_default())
});

fn options() -> OpenOptions {
    Database::options().commit_interval(None).threads(1)
}

/// Each edit is a place in two bytes, and what to put there. One at the end shortens `content`.
fn edit(content: &mut Vec<u8>, edits: &[u8]) {
    for &[low, high, byte] in edits.as_chunks().0 {
        let at = usize::from(u16::from_le_bytes([low, high])) % (content.len() + 1);
        match content.get_mut(at) {
            Some(old) => *old = byte,
            None => content.truncate(at.saturating_sub(byte.into())),
        }
    }
}

/// Four bytes give a chunk's encoding, width and length. The rest are its content or, if the first
/// is large, edits to a sound chunk, which has blocks or a listing.
pub fn chunk(input: &[u8]) -> Outcome {
    let [encoding, kind, extra, rows, rest @ ..] = input else { return Err("short".into()) };
    let width = [None, Some(1), Some(512)][usize::from(kind % 3)].map(|w| w + usize::from(*extra));
    if *encoding < 128 {
        return Ok(testing::read_chunk(encoding % 16, rest, width, usize::from(*rows))?);
    }
    let rows = usize::from(rows % 8);
    let (encoding, mut content) = testing::sound_chunk(width, rows)?;
    edit(&mut content, rest);
    Ok(testing::read_chunk(encoding, &content, width, rows)?)
}

/// Edits to the blob of the newest fixture that the first byte chooses. Its checksum is made right,
/// so they reach the decoders of records, logs and chunks.
pub fn blob(input: &[u8]) -> Outcome {
    let (folder, [position, edits @ ..]) = (tempfile::tempdir()?, input) else {
        return Err("short".into());
    };
    let path = folder.path().join("db");
    write_sparse(&path, &FIXTURES[1])?;
    testing::forge_blob(&path, usize::from(*position), |content| edit(content, edits))?;
    recover(&path).and(use_all(&path))
}

/// Edits, of four bytes each, to the used pages of the fixture that the first byte chooses.
pub fn pages(input: &[u8]) -> Outcome {
    let (folder, [format, edits @ ..]) = (tempfile::tempdir()?, input) else {
        return Err("short".into());
    };
    let mut file = FIXTURES[usize::from(*format) % FIXTURES.len()].clone();
    let mut used = Vec::from_iter(file.chunks_mut(PAGE).filter(|page| **page != [0; PAGE]));
    for &[page, low, high, byte] in edits.as_chunks().0 {
        let page = usize::from(page) % used.len();
        let at = usize::from(u16::from_le_bytes([low, high])) % used[page].len();
        used[page][at] = byte;
    }
    let path = folder.path().join("db");
    write_sparse(&path, &file)?;
    recover(&path).and(use_all(&path))
}

/// A file to import.
pub fn dataset(input: &[u8]) -> Outcome {
    let folder = tempfile::tempdir()?;
    let source = folder.path().join("source");
    std::fs::write(&source, input)?;
    // A header may honestly describe more steps than a fuzzer has time for.
    if Import::new([&source]).threads(1).preview(None)?.steps() < 100_000 {
        options().open(folder.path().join("db"))?.import("t", Import::new([source]))?;
    }
    Ok(())
}

fn write_sparse(path: &Path, bytes: &[u8]) -> Outcome {
    let mut file = File::create(path)?;
    for (offset, page) in (0..).step_by(PAGE).zip(bytes.chunks(PAGE)) {
        if page != [0; PAGE] {
            file.seek(SeekFrom::Start(offset))?;
            file.write_all(page)?;
        }
    }
    Ok(file.set_len(bytes.len() as u64)?)
}

fn recover(path: &Path) -> Outcome {
    let out = path.with_extension("saved");
    let findings = replaydb::salvage(path, &out, RecoveryOptions::new())?;
    let left = replaydb::verify(out, RecoveryOptions::new()).map(|after| after.damage);
    assert!(left.as_ref().is_ok_and(Vec::is_empty), "salvage has left {left:?}");
    findings.damage.first().map_or(Ok(()), |damage| Err(damage.causes.concat().into()))
}

fn use_all(path: &Path) -> Outcome {
    let db = options().open(path)?;
    let use_tables = || db.tables().map(|all| all.iter().for_each(|table| drop(use_table(table))));
    use_tables()?;
    db.undo_restore()?;
    for checkpoint in db.checkpoints()? {
        db.restore(&checkpoint.name)?;
    }
    use_tables()?;
    Ok(db.close()?)
}

fn use_table(table: &Table) -> replaydb::Result<()> {
    let ids = table.ids()?;
    table.get(&ids, None)?;
    // A rate limiter could make it wait.
    let sample = |options| table.sampler(options)?.sample_within(16, Duration::ZERO);
    for (name, strategy) in
        [("p", Strategy::Prioritized), ("s", Strategy::Shuffled), ("h", Strategy::MaxHeap)]
    {
        sample(SamplerOptions::named(name).strategy(strategy))?;
    }
    sample(SamplerOptions::new().slice_length(2).across_episodes(true))?;
    table.update_priorities(&ids[..1], &[2.0])?;
    table.episodes().map(drop)
}
