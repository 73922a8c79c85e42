//! Each mistake gets an error that names its cause, and changes nothing.

use std::fs;

use replaydb::ErrorKind::*;
use replaydb::{
    DType, Database, Field, FramePad, SamplerOptions, Schema, SliceBy, Step, Steps, Strategy,
    TableOptions, Value, WindowPad,
};

use crate::support::*;

#[test]
fn a_wrong_write_names_the_field() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 10);
    let with_action =
        |action: Value<'static>| Step::new().with("observation", &[1u8, 2]).with("action", action);
    table.add(&with_action(0u8.into())).unwrap();
    let mistakes = [
        (
            with_action(Value::from(&[1u8, 2, 3])),
            "\"action\": its shape is [3], but the table's is []",
        ),
        (with_action(0.5.into()), "\"action\": it is float64, which cannot be stored as"),
        (with_action(300.into()), "\"action\": element 0 is 300, which does not fit uint8"),
        (with_action("left".into()), "\"action\": it is text"),
        (with_action(Value::from(&[1u8]).with_shape(&[2])), "\"action\" has the wrong length"),
        (with_action(0u8.into()).with("action", 1u8), "\"action\" is given twice"),
        (with_action(0u8.into()).with("reward", 1.0), "\"reward\" is not in the table"),
        (with_action(0u8.into()).with("terminated", f32::NAN), "\"terminated\": element 0 is NaN"),
        (Step::new().with("action", 0u8), "\"observation\" is missing"),
        (Step::new(), "at least one field"),
    ];
    for (step, cause) in mistakes {
        assert_fails(table.add(&step), InvalidInput, &["test.replay", "table \"default\"", cause]);
    }
    assert_eq!(table.len().unwrap(), 1);
}

#[test]
fn a_refused_first_write_sets_no_schema() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 10);
    let unequal = Steps::new().with("image", &[0u8; 500]).with("flag", &[false; 501]);
    assert_fails(
        table.extend(&unequal),
        InvalidInput,
        &["\"flag\" has 501 rows", "\"image\" has 500"],
    );
    assert_fails(table.add(&Step::new().with("x", 1).priority(f32::NAN)), InvalidInput, &["NaN"]);
    assert_fails(
        table.extend(&Steps::new().with("x", 1)),
        InvalidInput,
        &["no axis for the steps"],
    );
    assert_eq!(table.schema().unwrap(), None);
}

#[test]
fn sampling_nothing_says_why() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 3);
    let sample = |options: SamplerOptions| table.sampler(options).unwrap().sample(1);
    assert_fails(sample(seeded()), NothingToSample, &["no steps"]);
    table.add(&Step::new().with("observation", 0).with("reward", 1.0f32)).unwrap();
    assert_fails(sample(seeded()), NothingToSample, &["no next observation"]);
    write_episode(&table, 1, 9, None);
    let too_long = sample(seeded().slice_length(4));
    assert_fails(too_long, NothingToSample, &["slice of 4", "every episode", "longest has 3"]);
    assert_fails(sample(seeded().frame_stack(4)), NothingToSample, &["frame stack"]);
}

#[test]
fn senseless_and_oversized_settings_are_refused() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = ring(&db, 10);
    write_episode(&table, 0, 3, None);
    let settings = [
        (seeded().alpha(f64::NAN), "alpha"),
        (seeded().beta(-1.0), "beta"),
        (seeded().slice_length(0), "slice_length"),
        (seeded().frame_stack(usize::MAX), "frame_stack"),
        (seeded().n_step(3, 1.5), "gamma"),
        (seeded().slice_length(2).stride(0), "stride"),
        (seeded().turns(0, 0), "every 0"),
    ];
    for (options, cause) in settings {
        assert_fails(table.sampler(options), InvalidInput, &[cause]);
    }
    assert_fails(table.sampler(seeded()).unwrap().sample(usize::MAX), InvalidInput, &["limits"]);
    assert_fails(
        Schema::new([Field::new("x", DType::F64, &[usize::MAX - 1, 2])]),
        InvalidInput,
        &["limit"],
    );
    assert_fails(
        db.table_with("new", TableOptions::new().capacity(0)),
        InvalidInput,
        &["capacity"],
    );
    assert_fails(db.table(""), InvalidInput, &["empty"]);
    assert_eq!(db.tables().unwrap().len(), 1);
}

#[test]
fn an_option_without_the_one_that_it_belongs_to_names_that_one() {
    let scratch = Scratch::new();
    let (table, prioritized) = (ring(&scratch.open(), 10), "strategy=\"prioritized\"");
    for (options, given, missing) in [
        (seeded().alpha(0.7), "alpha", prioritized),
        (seeded().strategy(Strategy::Shuffled).beta(0.4), "beta", prioritized),
        (seeded().strategy(Strategy::MaxHeap).epsilon(0.1), "epsilon", prioritized),
        (seeded().slice_by(SliceBy::Start), "slice_by", "slice_length"),
        (seeded().pad(true), "pad", "slice_length"),
        (seeded().across_episodes(true), "across_episodes", "slice_length"),
        (seeded().sum_rewards(true), "sum_rewards", "n_step"),
        (seeded().frame_pad(FramePad::Zero), "frame_pad", "frame_stack"),
        (seeded().window_pad(WindowPad::Edge), "window_pad", "windows"),
        (SamplerOptions::new().turns(0, 2), "turns", "seed"),
    ] {
        let cause = format!("{given} has no effect without {missing}");
        assert_fails(table.sampler(options), InvalidInput, &[&cause]);
    }
    let uniform = table.sampler(seeded().pad(false).across_episodes(false)).unwrap();
    assert_fails(uniform.set_beta(0.5), InvalidInput, &[prioritized]);
    let update = table.update(&[0u64], &Steps::new().priorities(&[1.0]));
    assert_fails(update, InvalidInput, &["update_priorities"]);
}

#[test]
fn a_setting_that_contradicts_the_stored_one_is_an_error() {
    let scratch = Scratch::new();
    write_episode(&ring(&scratch.open(), 10), 0, 1, None);
    let db = scratch.open();
    assert_eq!(db.table("default").unwrap().capacity(), Some(10));
    let other_capacity = db.table_with("default", TableOptions::new().capacity(11));
    assert_fails(other_capacity, InvalidInput, &["capacity is 10, but 11"]);
    let schema = Schema::new([Field::new("x", DType::U8, &[])]).unwrap();
    let other_fields = db.table_with("default", TableOptions::new().schema(schema));
    assert_fails(other_fields, InvalidInput, &["observation int32", "x uint8"]);
}

#[test]
fn a_file_that_is_no_database_is_named_and_left_as_it_is() {
    let scratch = Scratch::new();
    for content in [b"hello".to_vec(), noise(0, 100_000)] {
        fs::write(scratch.path(), &content).unwrap();
        for read_only in [false, true] {
            let opened = options().read_only(read_only).open(scratch.path());
            assert_fails(opened, InvalidInput, &["test.replay", "not a replaydb database"]);
        }
        assert!(fs::read(scratch.path()).unwrap() == content);
    }
    redb::Database::create(scratch.file("other.redb")).unwrap().close().unwrap();
    assert_fails(Database::open(scratch.file("other.redb")), InvalidInput, &["another program's"]);
    assert_fails(options().read_only(true).open(scratch.file("absent")), MissingFile, &["absent"]);
    assert_fails(options().create(false).open(scratch.file("absent")), MissingFile, &["absent"]);
    assert_fails(
        Database::open(scratch.file("no/folder.replay")),
        MissingFile,
        &["does not exist"],
    );
    assert!(!scratch.file("absent").exists());
}

#[test]
fn an_empty_file_becomes_a_database() {
    let scratch = Scratch::new();
    fs::write(scratch.path(), b"").unwrap();
    write_episode(&ring(&scratch.open(), 10), 0, 2, None);
    assert_eq!(ring(&scratch.open(), 10).len().unwrap(), 2);
}

#[test]
fn a_newer_format_or_feature_is_refused() {
    for (version, features, cause) in
        [(99, 0, "format version 99"), (2, 1 << 20, "features (0x100000)")]
    {
        let scratch = Scratch::new();
        scratch.open().close().unwrap();
        replaydb::testing::forge_format(&scratch.path(), version, features).unwrap();
        for read_only in [false, true] {
            let opened = options().read_only(read_only).open(scratch.path());
            assert_fails(opened, Unsupported, &[cause, "newer replaydb"]);
        }
    }
}

#[test]
fn a_read_only_or_closed_database_refuses_changes() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = ring(&db, 10);
    db.close().unwrap();
    assert_fails(table.add(&Step::new().with("x", 1)), Closed, &["closed"]);
    assert_fails(table.len(), Closed, &["closed"]);

    let db = options().read_only(true).open(scratch.path()).unwrap();
    let table = db.table("default").unwrap();
    assert_fails(table.add(&Step::new().with("x", 1)), ReadOnly, &["read-only"]);
    assert_fails(table.sampler(SamplerOptions::named("learner")), ReadOnly, &["read-only"]);
    assert_fails(db.checkpoint("a", b""), ReadOnly, &["read-only"]);
    assert_fails(db.table("typo"), NotFound, &["\"typo\"", "[\"default\"]"]);
}
