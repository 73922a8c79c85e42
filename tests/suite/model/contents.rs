//! What the steps hold: a frame, a vector and a text, so that each kind of column is used.

use replaydb::{Batch, Steps, Value};

use super::plain::Step;
use crate::support::noise;

const FRAME: usize = 1001;
const VECTOR: usize = 480;

/// The frame, the vector and the text of one observation; or zeros.
fn observation(tag: Option<u64>) -> [Vec<u8>; 3] {
    let Some(tag) = tag else { return [vec![0; FRAME], vec![0; VECTOR], Vec::new()] };
    let mut frame = noise(tag % 3, FRAME);
    frame[tag as usize % (FRAME - 7)..][..8].copy_from_slice(&tag.to_le_bytes());
    let text = format!("é{tag}").repeat(tag as usize % 200);
    [frame, noise(tag, VECTOR), text.into_bytes()]
}

struct Observations(Vec<u8>, Vec<u8>, Vec<String>);

impl Observations {
    fn of(tags: impl IntoIterator<Item = Option<u64>>) -> Self {
        let mut all = Self(Vec::new(), Vec::new(), Vec::new());
        for [frame, vector, text] in tags.into_iter().map(observation) {
            all.0.extend(frame);
            all.1.extend(vector);
            all.2.push(String::from_utf8(text).unwrap());
        }
        all
    }

    fn add_to<'a>(&'a self, steps: Steps<'a>, names: [&'a str; 3]) -> Steps<'a> {
        let rows = self.2.len();
        (steps.with(names[0], Value::from(&self.0).with_shape(&[rows, FRAME])))
            .with(names[1], Value::from(&self.1).with_shape(&[rows, VECTOR]))
            .with(names[2], Value::texts(&self.2))
    }
}

pub const CURRENT: [&str; 3] = ["observation/frame", "observation/vector", "observation/text"];
pub const STATE: [&str; 3] = ["state/frame", "state/vector", "state/text"];
pub const NEXT: [&str; 3] =
    ["next_observation/frame", "next_observation/vector", "next_observation/text"];

/// Passes the steps to `store` as the library takes them.
pub fn write<T>(stream: u32, steps: &[Step], store: impl FnOnce(&Steps<'_>) -> T) -> T {
    let current = Observations::of(steps.iter().map(|step| Some(step.observation)));
    let next = Observations::of(steps.iter().map(|step| step.next));
    let rewards: Vec<f32> = steps.iter().map(|step| step.reward).collect();
    let priorities: Vec<f32> = steps.iter().map(|step| step.priority).collect();
    let terminated: Vec<bool> = steps.iter().map(|step| step.terminated).collect();
    let truncated: Vec<bool> = steps.iter().map(|step| step.truncated).collect();
    let states = Observations::of(steps.iter().map(|step| Some(step.state)));
    let mut write = states
        .add_to(current.add_to(Steps::new().stream(stream), CURRENT), STATE)
        .with("reward", &rewards)
        .with("terminated", &terminated)
        .with("truncated", &truncated);
    if steps[0].next.is_some() {
        write = next.add_to(write, NEXT);
    }
    if !priorities[0].is_nan() {
        write = write.priorities(&priorities);
    }
    store(&write)
}

/// Passes new states to `store`.
pub fn overwrite<T>(tags: &[u64], store: impl FnOnce(Steps<'_>) -> T) -> T {
    store(Observations::of(tags.iter().copied().map(Some)).add_to(Steps::new(), STATE))
}

#[track_caller]
pub fn assert_observations(batch: &Batch, names: [&str; 3], tags: Vec<Option<u64>>) {
    let expected = Observations::of(tags);
    assert!(batch.values::<u8>(names[0]).unwrap() == expected.0, "{}", names[0]);
    assert!(batch.values::<u8>(names[1]).unwrap() == expected.1, "{}", names[1]);
    let texts = batch.get(names[2]).unwrap().items().iter().map(Vec::as_slice);
    assert!(texts.eq(expected.2.iter().map(String::as_bytes)), "{}", names[2]);
}
