//! What the steps hold. Each value follows from a tag that it starts with, so that it can be checked
//! on its own, and each kind of column and codec is used.

use std::path::Path;

use replaydb::{Batch, DType, Field, Schema, Steps, Value};

use crate::model::plain::Step;
use crate::support::{values, write_npz};

const FRAME: usize = 520;
const ACTION: usize = 300;
pub const STATE: usize = 200;
const LONGEST_NOTE: usize = 40;

/// A ragged field that is added and dropped. Writes leave it out.
pub const EXTRA: &str = "extra";

/// `spare` come between the reward and the state, in their column.
pub fn schema(spare: &[&str]) -> Schema {
    let mut fields = vec![
        Field::new("observation", DType::U8, &[FRAME]),
        Field::new("action", DType::U8, &[ACTION]),
        Field::new("reward", DType::F32, &[]),
        Field::new("state", DType::U8, &[STATE]),
        Field::new("note", DType::Bytes, &[]),
    ];
    fields.splice(3..3, spare.iter().map(|&name| Field::new(name, DType::I32, &[])));
    Schema::new(fields).unwrap()
}

fn value(tag: u64, width: usize) -> Vec<u8> {
    // `noise` would take a tenth of a simulation's time.
    let (mut word, mut words) = (if width == FRAME { tag % 2 } else { tag }, [tag; FRAME / 8]);
    for later in &mut words[1..width.div_ceil(8)] {
        word = (word ^ word >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9).wrapping_add(1 << 40 | 1);
        *later = word;
    }
    bytemuck::cast_slice(&words)[..width].to_vec()
}

pub fn rows(tags: impl IntoIterator<Item = u64>, width: usize) -> Vec<u8> {
    tags.into_iter().map(|tag| value(tag, width)).collect::<Vec<_>>().concat()
}

pub fn extra(tag: u64) -> [Vec<u64>; 1] {
    [vec![tag; 1 + tag as usize % 3]]
}

fn note(tag: u64) -> Vec<u8> {
    vec![b'a' + (tag % 26) as u8; tag as usize % LONGEST_NOTE]
}

/// The arrays of some steps.
struct Columns {
    wide: [(Vec<u8>, usize); 4],
    rewards: Vec<f32>,
    flags: [Vec<bool>; 2],
    notes: Vec<Vec<u8>>,
}

impl Columns {
    fn of(steps: &[Step]) -> Self {
        let wide = |tag: fn(&Step) -> u64, width| (rows(steps.iter().map(tag), width), width);
        let flags = |flag: fn(&Step) -> bool| steps.iter().map(flag).collect();
        Self {
            wide: [
                wide(|step| step.observation, FRAME),
                wide(|step| step.observation, ACTION),
                wide(|step| step.state, STATE),
                wide(|step| step.next.unwrap_or(0), FRAME),
            ],
            rewards: steps.iter().map(|step| step.reward).collect(),
            flags: [flags(|step| step.terminated), flags(|step| step.truncated)],
            notes: steps.iter().map(|step| note(step.observation)).collect(),
        }
    }
}

/// Passes the steps to `store` as the library takes them.
pub fn write<T>(stream: u32, steps: &[Step], store: impl FnOnce(&Steps<'_>) -> T) -> T {
    let Columns { wide, rewards, flags, notes } = Columns::of(steps);
    let priorities: Vec<f32> = steps.iter().map(|step| step.priority).collect();
    let mut write = (Steps::new().stream(stream).priorities(&priorities))
        .with("reward", &rewards)
        .with("terminated", &flags[0])
        .with("truncated", &flags[1])
        .with("note", Value::byte_strings(&notes));
    let names = ["observation", "action", "state", "next_observation"];
    for (name, (bytes, width)) in names.iter().zip(&wide).take(3 + steps[0].next.iter().len()) {
        write = write.with(name, Value::from(bytes).with_shape(&[steps.len(), *width]));
    }
    store(&write)
}

pub fn save_as_dataset(path: &Path, steps: &[Step]) {
    let (Columns { wide, rewards, flags, mut notes }, len) =
        (Columns::of(steps), steps.len() as u64);
    notes.iter_mut().for_each(|note| note.resize(LONGEST_NOTE, 0));
    let shapes = wide.each_ref().map(|(_, width)| [len, *width as u64]);
    write_npz(
        path,
        &[
            ("observations", "|u1", &shapes[0], &wide[0].0),
            ("actions", "|u1", &shapes[1], &wide[1].0),
            ("state", "|u1", &shapes[2], &wide[2].0),
            ("next_observations", "|u1", &shapes[3], &wide[3].0),
            ("rewards", "<f4", &[len], bytemuck::cast_slice(&rewards)),
            ("terminals", "|b1", &[len], bytemuck::cast_slice(&flags[0])),
            ("timeouts", "|b1", &[len], bytemuck::cast_slice(&flags[1])),
            ("note", &format!("|S{LONGEST_NOTE}"), &[len], &notes.concat()),
        ],
    );
}

/// A step as it is read.
#[derive(Clone, Debug, PartialEq)]
pub struct Row {
    pub number: u64,
    pub observation: u64,
    pub next: Option<u64>,
    pub state: u64,
    pub reward: f32,
    pub flags: [bool; 2],
    pub extra: Option<u64>,
}

/// Panics at a value that was never written.
pub fn read(batch: &Batch) -> Vec<Row> {
    let tags = |name: &str, width: usize| -> Option<Vec<u64>> {
        let tag = |row: &[u8]| {
            let tag = bytemuck::pod_read_unaligned(&row[..8]);
            assert!(row == value(tag, width), "wrong data in {name}");
            tag
        };
        Some(batch.get(name)?.as_bytes().chunks(width).map(tag).collect())
    };
    let (observations, states) =
        (tags("observation", FRAME).unwrap(), tags("state", STATE).unwrap());
    assert!(tags("action", ACTION).unwrap() == observations, "wrong data in action");
    let notes = observations.iter().map(|&tag| note(tag));
    assert!(notes.eq(batch.get("note").unwrap().items().iter().cloned()), "wrong data in note");
    let (next, rewards) = (tags("next_observation", FRAME), values::<f32>(batch, "reward"));
    let flags = ["terminated", "truncated"].map(|name| values::<bool>(batch, name));
    let extra_of = |item: &[u8]| {
        let tag = bytemuck::pod_read_unaligned(&item[..8]);
        assert!(item == bytemuck::cast_slice::<_, u8>(&extra(tag)[0]), "wrong data in {EXTRA}");
        tag
    };
    let row = |i: usize| Row {
        number: batch.ids[i] % (1 << 40),
        observation: observations[i],
        next: next.as_ref().map(|next| next[i]),
        state: states[i],
        reward: rewards[i],
        flags: [flags[0][i], flags[1][i]],
        extra: batch.get(EXTRA).map(|array| extra_of(&array.items()[i])),
    };
    (0..batch.len()).map(row).collect()
}
