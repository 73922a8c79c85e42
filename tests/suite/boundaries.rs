//! Nothing crosses the edge of an episode, or the ring's write head.

use replaydb::{
    EndReason, ErrorKind, FramePad, OnDiscontinuity, RestoreOptions, Step, Steps, TableOptions,
};

use crate::support::*;

#[test]
fn slices_start_only_where_they_fit_whatever_the_priorities() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 100);
    for len in [2, 1, 3, 3, 1] {
        write_episode(&table, 0, len, Some("terminated"));
    }
    table.update_priorities(&[0, 1, 2, 4, 9], &[1e6; 5]).unwrap();
    for options in [seeded(), prioritized()] {
        assert_eq!(drawn_ids(&table.sampler(options.slice_length(3)).unwrap()), [3, 6]);
    }
}

#[test]
fn n_step_windows_stop_at_the_write_head_also_after_a_restore() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = ring(&db, 10);
    write_episode(&table, 0, 13, None);
    let sampler = table.sampler(seeded().n_step(3, 0.5)).unwrap();
    db.checkpoint("full", b"").unwrap();
    for _ in 0..2 {
        for (id, reward, discount) in [(10, 1.75, 0.125), (11, 1.5, 0.25), (12, 1.0, 0.5)] {
            let (batch, row) = sample_at(&sampler, id);
            assert_eq!(values::<f32>(&batch, "reward")[row], reward);
            assert_eq!(values::<f32>(&batch, "discount")[row], discount);
            assert_eq!(values::<i32>(&batch, "next_observation")[row], 13);
        }
        write_episode(&table, 13, 20, None);
        db.restore_with(&RestoreOptions::newest().keep_open(true)).unwrap();
    }
}

#[test]
fn an_n_step_return_ends_with_its_episode() {
    for (flag, discount) in [("truncated", 0.25), ("terminated", 0.0)] {
        let scratch = Scratch::new();
        let table = ring(&scratch.open(), 100);
        let steps = Steps::new()
            .with("observation", &[0, 1, 2, 100])
            .with("next_observation", &[1, 2, 3, 101])
            .with("reward", &[1.0f32, 2.0, 3.0, 100.0])
            .with(flag, &[false, false, true, false]);
        table.extend(&steps).unwrap();
        let (batch, row) = sample_at(&table.sampler(seeded().n_step(3, 0.5)).unwrap(), 1);
        assert_eq!(values::<f32>(&batch, "reward")[row], 3.5);
        assert_eq!(values::<f32>(&batch, "discount")[row], discount);
        assert_eq!(values::<i32>(&batch, "next_observation")[row], 3);
        assert!(values::<bool>(&batch, flag)[row]);
    }
}

#[test]
fn the_final_observation_survives_a_timeout() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 100);
    write_episode(&table, 0, 2, Some("truncated"));
    write_episode(&table, 100, 1, None);
    let (batch, row) = sample_at(&table.sampler(seeded()).unwrap(), 1);
    assert_eq!(values::<i32>(&batch, "next_observation")[row], 2);
    assert!(!values::<bool>(&batch, "terminated")[row]);
}

#[test]
fn without_a_final_observation_only_a_terminated_last_step_is_a_transition() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 100);
    let steps = Steps::new()
        .with("observation", &[0, 1, 10, 11, 20, 21])
        .with("terminated", &[0, 1, 0, 0, 0, 0])
        .with("truncated", &[0, 0, 0, 1, 0, 0]);
    table.extend(&steps).unwrap();
    let sampler = table.sampler(seeded()).unwrap();
    assert_eq!(drawn_ids(&sampler), [0, 1, 2, 4]);
    let (batch, row) = sample_at(&sampler, 1);
    assert_eq!(values::<i32>(&batch, "next_observation")[row], 1);
    assert_eq!(drawn_ids(&table.sampler(seeded().slice_length(2)).unwrap()), [0, 2, 4]);
}

#[test]
fn interleaved_streams_never_share_a_transition() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 100);
    let rows = [(0, 0), (1, 10), (0, 1), (1, 11), (1, 12), (0, 100), (1, 13)];
    for (stream, seen) in rows {
        let step = Step::new().with("observation", seen).with("next_observation", seen + 1);
        table.add(&step.with("terminated", seen == 1).stream(stream)).unwrap();
    }
    assert_eq!(episode_lengths(&table), [2, 4, 1]);
    let batch = table.sampler(seeded()).unwrap().sample(200).unwrap();
    let expected: Vec<i32> = values::<i32>(&batch, "observation").iter().map(|o| o + 1).collect();
    assert_eq!(values::<i32>(&batch, "next_observation"), expected);
}

#[test]
fn a_resume_cuts_the_open_episode() {
    let scratch = Scratch::new();
    let db = scratch.open();
    write_episode(&ring(&db, 100), 0, 3, None);
    db.checkpoint("mid-episode", b"").unwrap();
    db.close().unwrap();

    let db = options().keep_open(true).open(scratch.path()).unwrap();
    db.resume().unwrap();
    let table = ring(&db, 100);
    write_episode(&table, 3, 7, Some("terminated"));
    assert_eq!(episode_lengths(&table), [3, 7]);
    assert_eq!(table.episodes().unwrap()[0].end, Some(EndReason::Cut));
    let (batch, row) = sample_at(&table.sampler(seeded()).unwrap(), 2);
    assert!(values::<bool>(&batch, "truncated")[row]);
    assert_eq!(values::<bool>(&table.get(&[2], None).unwrap(), "truncated"), [false]);
}

#[test]
fn a_discarded_episode_is_never_sampled_also_after_reopening() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let table = ring(&db, 100);
    write_episode(&table, 0, 5, Some("terminated"));
    write_episode(&table, 10, 3, None);
    assert_eq!(table.discard_episode(0).unwrap(), 3);
    write_episode(&table, 20, 4, Some("terminated"));
    let kept = [0, 1, 2, 3, 4, 8, 9, 10, 11];
    assert_eq!(drawn_ids(&table.sampler(prioritized()).unwrap()), kept);
    db.close().unwrap();
    assert_eq!(drawn_ids(&ring(&scratch.open(), 100).sampler(seeded()).unwrap()), kept);
}

#[test]
fn a_stack_is_padded_at_an_episodes_start_and_not_drawn_once_eviction_breaks_it() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 6);
    write_episode(&table, 1, 5, Some("truncated"));
    write_episode(&table, 11, 2, None);
    for (pad, stack) in [(FramePad::Repeat, [11, 11, 12]), (FramePad::Zero, [0, 11, 12])] {
        let sampler = table.sampler(seeded().frame_stack(3).frame_pad(pad)).unwrap();
        assert_eq!(drawn_ids(&sampler), [3, 4, 5, 6]);
        let (batch, row) = sample_at(&sampler, 6);
        assert_eq!(batch.get("observation").unwrap().shape(), [500, 3]);
        assert_eq!(values::<i32>(&batch, "observation")[3 * row..][..3], stack);
        assert_eq!(values::<i32>(&batch, "next_observation")[3 * row..][..3], [11, 12, 13]);
    }
}

#[test]
fn padding_never_stands_for_a_step_that_was_evicted_or_is_still_to_come() {
    let scratch = Scratch::new();
    let table = ring(&scratch.open(), 7);
    write_episode(&table, 0, 6, Some("truncated"));
    write_episode(&table, 10, 3, None);
    let windows = table.sampler(seeded().window("observation", [-1, 0, 2])).unwrap();
    let slices = table.sampler(seeded().slice_length(5).pad(true)).unwrap();
    assert_eq!([drawn_ids(&windows), drawn_ids(&slices)], [vec![3, 4, 5, 6], vec![2]]);
    table.end_episode(0, None).unwrap();
    assert_eq!([drawn_ids(&windows), drawn_ids(&slices)], [vec![3, 4, 5, 6, 7, 8], vec![2, 6]]);

    table.clear().unwrap();
    write_episode(&table, 0, 2, None);
    assert_fails(windows.sample(1), ErrorKind::NothingToSample, &["still to come", "end the open"]);
    assert_fails(slices.sample(1), ErrorKind::NothingToSample, &["once it has ended"]);
}

#[test]
fn a_discontinuity_is_refused_unless_the_table_splits() {
    let scratch = Scratch::new();
    let db = scratch.open();
    let strict = db.table("strict").unwrap();
    write_episode(&strict, 0, 2, None);
    let jump = Step::new().with("observation", 50).with("reward", 1.0f32);
    assert_fails(strict.add(&jump), ErrorKind::InvalidInput, &["next_observation", "stream 0"]);
    assert_eq!(strict.len().unwrap(), 2);

    let split = TableOptions::new().on_discontinuity(OnDiscontinuity::Split);
    let lenient = db.table_with("lenient", split).unwrap();
    write_episode(&lenient, 0, 2, None);
    write_episode(&lenient, 50, 1, None);
    assert_eq!(episode_lengths(&lenient), [2, 1]);
    assert_eq!(values::<i32>(&everything(&lenient), "next_observation"), [1, 2, 51]);
}
