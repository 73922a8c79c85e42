//! Every format, read a row or a few at a time and interrupted after each, gives what it gives whole.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use replaydb::{Done, ErrorKind, Export, Import, ImportProgress, LastRow, Strategy};

use crate::import::assert_same;
use crate::support::*;

type Choose = fn(Import<'static>) -> Import<'static>;

fn fixture(name: &str) -> PathBuf {
    Path::new("tests/fixtures/datasets").join(name)
}

fn assert_resumes(source: &Path, choose: Choose) {
    let scratch = Scratch::new();
    let whole = options().open(scratch.file("whole.replay")).unwrap();
    let expected = whole.import("t", choose(Import::new([source]))).unwrap();
    let stop = |progress| match progress {
        ImportProgress::Importing { .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    let (db, mut interruptions) = (scratch.open(), 0);
    let summary = loop {
        // The blocks of a later run need not end where the earlier run's did.
        let (threads, bytes) = [(1, 1), (3, 1), (2, 90)][interruptions % 3];
        let import = choose(Import::new([source])).threads(threads).wave_bytes(bytes);
        match db.import("t", import.on_progress(stop)) {
            Ok(summary) => break summary,
            Err(error) => assert_eq!(error.kind(), ErrorKind::Interrupted, "{error}"),
        }
        interruptions += 1;
    };
    assert!(interruptions > 1 && summary.resumed_steps == summary.steps(), "{source:?}");
    assert_eq!(format!("{:?}", summary.sources), format!("{:?}", expected.sources));
    let tables = [db.table("t").unwrap(), whole.table("t").unwrap()];
    assert_same(&tables[0], &tables[1]);
    let prioritized = seeded().strategy(Strategy::Prioritized).window("terminated", [0]);
    let [resumed, whole] = tables.map(|table| {
        let batch = table.sampler(prioritized.clone()).unwrap().sample(200).unwrap();
        (batch.ids, batch.probabilities)
    });
    assert_eq!(resumed, whole);
}

#[test]
fn rlds_with_either_last_row() {
    let source = fixture("rlds-robot");
    assert_resumes(&source, |import| import.decode_images(true));
    assert_resumes(&source, |import| import.decode_images(true).last_row(LastRow::Final));
    assert_resumes(&fixture("rlds-control"), |import| import.splits(["all"]).max_episodes(4));
}

#[test]
fn lerobot_with_videos() {
    assert_resumes(&fixture("lerobot-v3"), |import| import.done(Done::Terminated).max_episodes(3));
}

#[test]
fn d3rlpy_and_dopamine() {
    assert_resumes(&fixture("d3rlpy-1.0"), |import| import);
    assert_resumes(&fixture("d3rlpy-2/tuples.h5"), |import| import);
    assert_resumes(&fixture("dopamine/run"), |import| import);
}

#[test]
fn a_chain_of_chunks_whose_episodes_cross_files() {
    let scratch = Scratch::new();
    let rows = noise(0, 15);
    let flags = |set: &[usize]| Vec::from_iter((0..15).map(|row| u8::from(set.contains(&row))));
    let (firsts, lasts) = (flags(&[0, 6, 10]), flags(&[5, 9]));
    for (number, ids) in ["a-b", "b-c", "c-d"].into_iter().enumerate() {
        let own = 5 * number..5 * number + 5;
        let arrays = [
            ("image", &rows),
            ("action", &rows),
            ("reward", &rows),
            ("is_first", &firsts),
            ("is_last", &lasts),
            ("is_terminal", &lasts),
        ];
        let arrays = arrays.map(|(name, all)| (name, "|u1", &[5][..], &all[own.clone()]));
        write_npz(&scratch.file(&format!("20260101T00000{number}-{ids}-5.npz")), &arrays);
    }
    assert_resumes(&scratch.file(""), |import| import);
}

#[test]
fn exports_with_priorities_and_attributes() {
    let scratch = Scratch::new();
    let table = scratch.open().table("t").unwrap();
    let import = || Import::new([fixture("rlds-control")]).max_episodes(2);
    table.import_dataset(import().last_row(LastRow::Final)).unwrap();
    table.import_dataset(import().last_row(LastRow::Step).again(true)).unwrap();
    table.update_priorities(&table.ids().unwrap()[2..4], &[0.5, 7.0]).unwrap();
    for format in ["d4rl", "minari", "parquet"] {
        table.export(Export::new(scratch.file(format)).format(format)).unwrap();
        assert_resumes(&scratch.file(format), |import| import);
    }
}

#[test]
fn an_episode_column_and_a_step_limit() {
    let (scratch, rows) = (Scratch::new(), noise(0, 14));
    let arrays = [
        ("observations", &rows[..13]),
        ("next_observations", &rows[1..]),
        ("actions", &rows[..13]),
        ("rewards", &rows[..13]),
        ("terminals", &[0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0]),
        ("run", &[1, 1, 1, 2, 2, 2, 2, 2, 2, 3, 3, 4, 4]),
    ];
    write_npz(&scratch.file("a.npz"), &arrays.map(|(name, all)| (name, "|u1", &[13][..], all)));
    assert_resumes(&scratch.file("a.npz"), |import| import.episode_column("run").step_limit(4));
}

#[test]
fn the_rest_of_a_source_of_which_the_table_has_a_part() {
    let (scratch, source) = (Scratch::new(), fixture("d3rlpy-1.0"));
    let db = scratch.open();
    let total = db.import("whole", Import::new([&source])).unwrap().episodes();
    db.import("parts", Import::new([&source]).max_episodes(1)).unwrap();
    let stop = |progress| match progress {
        ImportProgress::Importing { .. } => ControlFlow::Break(()),
        _ => ControlFlow::Continue(()),
    };
    let import = || db.import("parts", Import::new([&source]).wave_bytes(1).on_progress(stop));
    let summary = std::iter::repeat_with(import).take(1000).find_map(Result::ok).unwrap();
    assert_eq!((summary.episodes(), summary.resumed_steps), (total - 1, summary.steps()));
    let [parts, whole] = ["parts", "whole"].map(|name| {
        let table = db.table(name).unwrap();
        let lengths = Vec::from_iter(table.episodes().unwrap().iter().map(|episode| episode.len));
        let steps = table.get(&table.ids().unwrap(), None).unwrap();
        (lengths, steps.get("observation").unwrap().as_bytes().to_vec())
    });
    assert_eq!(parts, whole);
}
