//! After `compact` the file has no value that neither a table nor a checkpoint can give.

use std::collections::BTreeMap;
use std::fs;

use replaydb::{
    Attribute, Batch, CompactOptions, Database, Remover, ReportOptions, RestoreOptions, Step,
    Steps, Table, TableOptions, Value,
};

use crate::support::*;
use crate::tags::{find, tag_of};

const STATE: usize = 200;

/// Writes values that each have a tag of their own.
#[derive(Default)]
struct Author {
    /// The table and the field of each tag.
    tags: BTreeMap<u64, String>,
    count: u64,
}

impl Author {
    fn value(&mut self, table: &Table, field: &str, len: usize) -> Vec<u8> {
        self.count += 1;
        let value = noise(self.count, len);
        self.tags.insert(tag_of(&value), format!("{field} of {}", table.name()));
        value
    }

    /// A frame that differs little from the others, and a vector.
    fn observation(&mut self, table: &Table) -> [Vec<u8>; 2] {
        let frame = [self.value(table, "frame", 8), noise(0, 592)].concat();
        [frame, self.value(table, "vector", 24)]
    }

    fn episode(&mut self, table: &Table, stream: u32, len: usize, ends: bool) {
        let mut now = self.observation(table);
        for number in 1..=len {
            let next = self.observation(table);
            let (action, note) = (self.value(table, "action", 24), self.value(table, "note", 60));
            // A first value stays for as long as its step does, so it has no tag.
            let state = noise(u64::MAX - self.count, STATE);
            let step = Step::new().with("frame", &now[0]).with("next_frame", &next[0]);
            let step = step.with("vector", &now[1]).with("next_vector", &next[1]);
            let step = step.with("action", &action).with("note", Value::bytes(&note));
            let step = step.with("state", &state).with("terminated", ends && number == len);
            table.add(&step.stream(stream).priority(action[0].into())).unwrap();
            now = next;
        }
    }

    fn episodes(&mut self, db: &Database, table: &Table, count: usize) {
        for number in 0..count {
            self.episode(table, 0, 10, true);
            if number % 16 == 0 {
                self.update(table, 30);
                db.commit().unwrap();
            }
        }
    }

    fn update(&mut self, table: &Table, newest: usize) {
        let ids = Vec::from_iter(table.ids().unwrap().into_iter().rev().take(newest));
        let states = Vec::from_iter(ids.iter().map(|_| self.value(table, "state", STATE))).concat();
        let states = Value::from(&states).with_shape(&[ids.len(), STATE]);
        table.update(&ids, &Steps::new().with("state", states)).unwrap();
    }

    fn forget_those_in(&mut self, batch: &Batch) {
        for (name, array) in batch.iter().filter(|(name, _)| *name != "terminated") {
            let tags: Vec<u64> = match name {
                "note" => array.items().iter().map(|item| tag_of(item)).collect(),
                "truncated" => Vec::new(),
                _ => array.as_bytes().chunks(array.shape()[1]).map(tag_of).collect(),
            };
            tags.iter().for_each(|tag| _ = self.tags.remove(tag));
        }
    }
}

/// How many of `tags` the file has, by table and field.
fn found<'a>(scratch: &Scratch, tags: &'a BTreeMap<u64, String>) -> BTreeMap<&'a str, usize> {
    let mut counts = BTreeMap::new();
    for tag in find(&fs::read(scratch.path()).unwrap(), tags.keys().copied()).keys() {
        *counts.entry(&*tags[tag]).or_default() += 1;
    }
    counts
}

#[test]
fn compaction_leaves_no_removed_value_and_later_commits_bring_none_back() {
    remove_and_compact(false);
}

#[test]
fn compaction_does_the_same_for_tables_that_nobody_has_used_since_the_open() {
    remove_and_compact(true);
}

fn remove_and_compact(reopens: bool) {
    let (scratch, mut author) = (Scratch::new(), Author::default());
    let db = scratch.open();
    let table = |name, settings: TableOptions| db.table_with(name, settings.mutable(["state"]));
    let ring = || TableOptions::new().capacity(333);
    let tables = [
        table("evicted", ring()),
        table("thinned", ring().remover(Remover::MinHeap)),
        table("cleared", TableOptions::new()),
        table("discarded", TableOptions::new()),
        table("updated", TableOptions::new()),
    ]
    .map(Result::unwrap);
    let [evicted, thinned, cleared, discarded, updated] = &tables;
    let contents = |tables: &[Table]| Vec::from_iter(tables.iter().map(everything));

    author.episodes(&db, evicted, 50);
    db.checkpoint("kept", b"").unwrap();
    let saved = everything(evicted);
    author.episodes(&db, evicted, 100);
    author.episodes(&db, thinned, 60);
    author.episodes(&db, cleared, 40);
    cleared.clear().unwrap();
    author.episodes(&db, cleared, 1);
    for first in [1, 5, 9] {
        author.episodes(&db, discarded, 12);
        (first..first + 4).for_each(|stream| author.episode(discarded, stream, 7, false));
        db.commit().unwrap();
        discarded.discard_episode(first).unwrap();
    }
    author.episodes(&db, updated, 60);
    for _ in 0..4 {
        author.update(updated, 90);
        db.commit().unwrap();
    }

    let present = contents(&tables);
    present.iter().chain([&saved]).for_each(|batch| author.forget_those_in(batch));
    let (removed, before) = (author.tags.clone(), found(&scratch, &author.tags).len());
    assert!(before >= 18, "only {before} kinds of value were there to be found");
    if reopens {
        db.close().unwrap();
    }
    let db = options().keep_open(true).open(scratch.path()).unwrap();
    db.compact(CompactOptions::new()).unwrap();
    assert_eq!(found(&scratch, &removed), BTreeMap::new());
    let reader = options().read_only(true).open(scratch.path()).unwrap();
    assert!(contents(&reader.tables().unwrap()) == present);

    // Enough to seal whatever was unsealed.
    for table in &db.tables().unwrap() {
        for _ in 0..5 {
            author.update(table, 90);
            db.commit().unwrap();
        }
    }
    assert_eq!(found(&scratch, &removed), BTreeMap::new(), "after later updates");
    db.tables().unwrap().iter().for_each(|table| author.episodes(&db, table, 30));
    db.commit().unwrap();
    assert_eq!(found(&scratch, &removed), BTreeMap::new(), "after later commits");
    db.restore_with(&RestoreOptions::named("kept").keep_open(true)).unwrap();
    assert!(everything(&db.table("evicted").unwrap()) == saved);
}

#[test]
fn a_backup_after_a_compaction_has_no_removed_step_either() {
    let scratch = Scratch::new();
    let (db, copy) = (scratch.open(), scratch.file("copy"));
    let first = noise(0, 100);
    let has_the_first_step = || {
        db.backup(&copy, replaydb::BackupOptions::new()).unwrap();
        fs::read(&copy).unwrap().windows(100).any(|bytes| bytes == first)
    };
    write_noise(&ring(&db, 1000), 0, 1000, 100);
    assert!(has_the_first_step());
    write_noise(&ring(&db, 1000), 1000, 10, 100);
    db.compact(CompactOptions::new()).unwrap();
    assert!(!has_the_first_step());
}

#[test]
fn compaction_leaves_no_attribute_of_a_removed_episode_and_none_that_was_replaced() {
    let (scratch, mut author) = (Scratch::new(), Author::default());
    let db = scratch.open();
    let table = db.table_with("t", TableOptions::new().capacity(40).remover(Remover::MinHeap));
    let table = table.unwrap();
    let mut record = |priority: f32| {
        table.add(&Step::new().with("x", 0).priority(priority)).unwrap();
        for _ in 0..2 {
            let note = Attribute::Bytes(author.value(&table, "attribute", 200));
            table.end_episode(0, Some(&[("note".into(), note)].into())).unwrap();
        }
    };
    // The first stays, so that the others are removed from the middle.
    (0..60u8).for_each(|number| record(if number == 0 { 100.0 } else { number.into() }));
    db.commit().unwrap();
    let (episodes, mut removed) = (table.episodes().unwrap(), author.tags.clone());
    for episode in &episodes {
        let Attribute::Bytes(note) = &episode.attributes["note"] else { panic!("no note") };
        removed.remove(&tag_of(note)).unwrap();
    }
    assert_eq!(found(&scratch, &removed).values().sum::<usize>(), 80);
    db.compact(CompactOptions::new()).unwrap();
    assert_eq!(found(&scratch, &removed), BTreeMap::new());
    let reader = options().read_only(true).open(scratch.path()).unwrap();
    assert_eq!(reader.table("t").unwrap().episodes().unwrap(), episodes);

    // Enough to seal the log.
    let filler = Attribute::Bytes(noise(0, 40_000));
    for _ in 0..2 {
        table.end_episode(0, Some(&[("filler".into(), filler.clone())].into())).unwrap();
    }
    db.commit().unwrap();
    assert_eq!(found(&scratch, &removed), BTreeMap::new(), "after later commits");
    db.report(scratch.file("report.html"), ReportOptions::new()).unwrap();
}

#[test]
fn compaction_erases_a_dropped_field_once_no_checkpoint_holds_it() {
    // The vector and the action share a column with the state, and the frame and the note have their own.
    for (name, reopens) in ["vector", "action", "state", "frame", "note"]
        .into_iter()
        .zip([false, true].into_iter().cycle())
    {
        let (scratch, mut author) = (Scratch::new(), Author::default());
        let db = scratch.open();
        let table = db.table_with("t", TableOptions::new().mutable(["state"])).unwrap();
        author.episodes(&db, &table, 60);
        author.episode(&table, 1, 7, false);
        let saved = everything(&table);
        db.checkpoint("before", b"").unwrap();
        table.drop_field(name).unwrap();
        let present = everything(&table);
        author.forget_those_in(&present);
        db.compact(CompactOptions::new()).unwrap();
        assert!(found(&scratch, &author.tags).contains_key(&*format!("{name} of t")), "{name}");
        let then = options().checkpoint("before").open(scratch.path()).unwrap();
        assert!(everything(&then.table("t").unwrap()) == saved, "{name}");
        drop(then);

        db.delete_checkpoint("before").unwrap();
        if reopens {
            db.close().unwrap();
        }
        let db = options().keep_open(true).open(scratch.path()).unwrap();
        db.compact(CompactOptions::new()).unwrap();
        assert_eq!(found(&scratch, &author.tags), BTreeMap::new(), "{name}");
        let table = db.table("t").unwrap();
        assert!(everything(&table) == present, "{name}");
        table.end_episode(1, None).and_then(|()| db.close()).unwrap();
        assert_eq!(found(&scratch, &author.tags), BTreeMap::new(), "{name}, after a later commit");
        assert!(everything(&scratch.open().table("t").unwrap()) == present, "{name}");
    }
}
