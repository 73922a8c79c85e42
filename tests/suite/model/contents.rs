//! What the steps hold: a frame, a vector, a text and ragged points, so that each kind of column is used.

use replaydb::{Batch, DType, Field, Schema, Steps, Value};

use super::plain::Step;
use crate::support::noise;

const FRAME: usize = 1001;
const VECTOR: usize = 480;

/// The frame, the vector, the text and the points of one observation; or zeros.
fn observation(tag: Option<u64>) -> [Vec<u8>; 4] {
    let Some(tag) = tag else { return [vec![0; FRAME], vec![0; VECTOR], Vec::new(), Vec::new()] };
    let mut frame = noise(tag % 3, FRAME);
    frame[tag as usize % (FRAME - 7)..][..8].copy_from_slice(&tag.to_le_bytes());
    let text = format!("é{tag}").repeat(tag as usize % 200);
    [frame, noise(tag, VECTOR), text.into_bytes(), noise(tag, tag as usize % 7 * 3)]
}

struct Observations(Vec<u8>, Vec<u8>, Vec<String>, Vec<Vec<u8>>);

impl Observations {
    fn of(tags: impl IntoIterator<Item = Option<u64>>) -> Self {
        let mut all = Self(Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for [frame, vector, text, points] in tags.into_iter().map(observation) {
            all.0.extend(frame);
            all.1.extend(vector);
            all.2.push(String::from_utf8(text).unwrap());
            all.3.push(points);
        }
        all
    }

    fn add_to<'a>(&'a self, steps: Steps<'a>, names: [&'a str; 4], is_ragged: bool) -> Steps<'a> {
        let rows = self.2.len();
        let steps = (steps.with(names[0], Value::from(&self.0).with_shape(&[rows, FRAME])))
            .with(names[1], Value::from(&self.1).with_shape(&[rows, VECTOR]))
            .with(names[2], Value::texts(&self.2));
        if is_ragged { steps.with(names[3], Value::ragged::<u8>(&self.3, &[3])) } else { steps }
    }
}

pub const CURRENT: [&str; 4] =
    ["observation/frame", "observation/vector", "observation/text", "observation/points"];
pub const STATE: [&str; 4] = ["state/frame", "state/vector", "state/text", "state/points"];
pub const NEXT: [&str; 4] = [
    "next_observation/frame",
    "next_observation/vector",
    "next_observation/text",
    "next_observation/points",
];

/// A table has the points only if it is made with this, since they must be declared.
pub fn ragged_schema() -> Schema {
    let fields = |[frame, vector, text, points]: [&str; 4]| {
        [
            Field::new(frame, DType::U8, &[FRAME]),
            Field::new(vector, DType::U8, &[VECTOR]),
            Field::new(text, DType::Text, &[]),
            Field::new(points, DType::U8, &[Field::VARIABLE, 3]),
        ]
    };
    let reward = Field::new("reward", DType::F32, &[]);
    Schema::new([CURRENT, STATE].into_iter().flat_map(fields).chain([reward])).unwrap()
}

/// Passes the steps to `store` as the library takes them.
pub fn write<T>(
    stream: u32,
    steps: &[Step],
    is_ragged: bool,
    store: impl FnOnce(&Steps<'_>) -> T,
) -> T {
    let current = Observations::of(steps.iter().map(|step| Some(step.observation)));
    let next = Observations::of(steps.iter().map(|step| step.next));
    let rewards: Vec<f32> = steps.iter().map(|step| step.reward).collect();
    let priorities: Vec<f32> = steps.iter().map(|step| step.priority).collect();
    let terminated: Vec<bool> = steps.iter().map(|step| step.terminated).collect();
    let truncated: Vec<bool> = steps.iter().map(|step| step.truncated).collect();
    let states = Observations::of(steps.iter().map(|step| Some(step.state)));
    let mut write = states
        .add_to(current.add_to(Steps::new().stream(stream), CURRENT, is_ragged), STATE, is_ragged)
        .with("reward", &rewards)
        .with("terminated", &terminated)
        .with("truncated", &truncated);
    if steps[0].next.is_some() {
        write = next.add_to(write, NEXT, is_ragged);
    }
    if !priorities[0].is_nan() {
        write = write.priorities(&priorities);
    }
    store(&write)
}

/// Passes new states to `store`.
pub fn overwrite<T>(tags: &[u64], is_ragged: bool, store: impl FnOnce(Steps<'_>) -> T) -> T {
    store(Observations::of(tags.iter().copied().map(Some)).add_to(Steps::new(), STATE, is_ragged))
}

#[track_caller]
pub fn assert_observations(batch: &Batch, names: [&str; 4], tags: Vec<Option<u64>>) {
    let expected = Observations::of(tags);
    assert!(batch.values::<u8>(names[0]).unwrap() == expected.0, "{}", names[0]);
    assert!(batch.values::<u8>(names[1]).unwrap() == expected.1, "{}", names[1]);
    let texts = batch.get(names[2]).unwrap().items().iter().map(Vec::as_slice);
    assert!(texts.eq(expected.2.iter().map(String::as_bytes)), "{}", names[2]);
    let Some(points) = batch.get(names[3]) else { return };
    let (points, offsets) = points.packed().unwrap();
    let lengths = offsets.windows(2).map(|ends| 3 * (ends[1] - ends[0]) as usize);
    assert!(lengths.eq(expected.3.iter().map(Vec::len)), "{}", names[3]);
    assert!(points.as_bytes() == expected.3.concat(), "{}", names[3]);
}
