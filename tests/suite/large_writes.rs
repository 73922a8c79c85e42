//! A write that is stored in pieces, while the disk takes them, is still one write.

use std::fs;

use replaydb::{OnDiscontinuity, RecoveryOptions, Steps, Table, TableOptions, Value};

use crate::support::*;

const WIDTH: usize = 252;
/// So many rows of an observation and a number make a piece.
const PIECE: usize = (8 << 20) / (WIDTH + 4);
const ROWS: usize = 3 * PIECE + 100;

struct Transitions {
    observations: Vec<u8>,
    next: Vec<u8>,
    numbers: Vec<f32>,
    terminated: Vec<bool>,
}

impl Transitions {
    /// Episodes end by a flag or by a discontinuity: at the edge of a piece, beside it, and not there.
    fn new() -> Self {
        let all = noise(0, (ROWS + 1) * WIDTH);
        let (observations, mut next) = (all[..ROWS * WIDTH].to_vec(), all[WIDTH..].to_vec());
        for last in [7, PIECE - 1, PIECE, 2 * PIECE - 2, 3 * PIECE + 1] {
            next[last * WIDTH] ^= 1;
        }
        let flagged = [5, PIECE - 2, 2 * PIECE - 1, 2 * PIECE];
        let terminated = Vec::from_iter((0..ROWS).map(|row| flagged.contains(&row)));
        Self {
            observations,
            next,
            numbers: Vec::from_iter((0..ROWS).map(|n| n as f32)),
            terminated,
        }
    }

    fn write_to(&self, table: &Table) {
        let steps = Steps::new()
            .with("observation", Value::from(&self.observations).with_shape(&[ROWS, WIDTH]))
            .with("next_observation", Value::from(&self.next).with_shape(&[ROWS, WIDTH]))
            .with("number", &self.numbers)
            .with("terminated", &self.terminated);
        table.extend(&steps.priorities(&self.numbers)).unwrap();
    }
}

#[test]
fn it_keeps_its_values_episodes_and_priorities_and_is_committed_whole_or_not_at_all() {
    let (scratch, given) = (Scratch::new(), Transitions::new());
    let db = options().cache_bytes(0).open(scratch.path()).unwrap();
    let table = db.table_with("t", TableOptions::new().on_discontinuity(OnDiscontinuity::Split));
    let table = table.unwrap();
    db.commit().unwrap();
    given.write_to(&table);
    let reader = options().read_only(true).open(scratch.path()).unwrap().table("t").unwrap();
    assert_eq!(reader.len().unwrap(), 0);
    // This waits for whatever the first has left unwritten.
    given.write_to(
        &db.table_with("other", TableOptions::new().on_discontinuity(OnDiscontinuity::Split))
            .unwrap(),
    );
    assert!(fs::metadata(scratch.path()).unwrap().len() > (PIECE * WIDTH) as u64);
    assert_eq!(reader.len().unwrap(), 0);
    db.commit().unwrap();

    let piece = PIECE as u64;
    for table in [&table, &reader] {
        assert_eq!(episode_lengths(table), [6, 2, piece - 9, 1, 1, piece - 2, 1, 1, piece + 1, 98]);
        let batch = everything(table);
        assert!(values::<u8>(&batch, "observation") == given.observations);
        assert!(values::<u8>(&batch, "next_observation") == given.next);
        assert!(values::<f32>(&batch, "number") == given.numbers);
        assert!(values::<bool>(&batch, "terminated") == given.terminated);
        let drawn = table.sampler(prioritized().alpha(1.0)).unwrap().sample(1000).unwrap();
        let total = (ROWS * (ROWS - 1) / 2) as f64;
        for (&id, &probability) in drawn.ids.iter().zip(&drawn.probabilities) {
            assert!((probability * total / id as f64 - 1.0).abs() < 1e-4, "step {id}");
        }
    }
    assert_eq!(replaydb::verify(scratch.path(), RecoveryOptions::new()).unwrap().damage, []);
}
