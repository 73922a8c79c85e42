//! Random writes, to the table and to the model.

use rand::RngExt;
use replaydb::Autoreset;

use super::plain::Step;
use super::{Run, STREAMS, contents};

impl Run {
    fn random_step(
        &mut self,
        announced: Option<u64>,
        (has_next, has_priority): (bool, bool),
    ) -> Step {
        let ends = self.random.random_bool(self.end_chance);
        let flags = if ends { self.random.random_range(1..4) } else { 0 };
        let continues = self.random.random_bool(0.99);
        Step {
            observation: announced.filter(|_| continues).unwrap_or(self.random.random()),
            next: has_next.then(|| self.random.random()),
            state: self.random.random(),
            reward: self.random.random_range(-8..8) as f32,
            terminated: flags & 1 != 0,
            truncated: flags & 2 != 0,
            priority: if has_priority { self.priority() } else { f32::NAN },
            episode: 0,
            is_live: true,
        }
    }

    pub(super) fn extend(&mut self) {
        let stream = self.random.random_range(0..STREAMS);
        let len = if self.random.random() { 1 } else { self.random.random_range(1..120) };
        let given = (self.random.random_bool(0.8), self.random.random());
        let mut announced = self.model.announced(stream);
        let mut steps = Vec::new();
        for _ in 0..len {
            let step = self.random_step(announced, given);
            announced = step.next.filter(|_| !(step.terminated || step.truncated));
            steps.push(step);
        }
        let first = self.model.steps.len() as u64;
        let ids =
            contents::write(stream, &steps, self.is_ragged, |steps| self.table().extend(steps));
        assert_eq!(ids.unwrap(), first..first + len);
        self.model.write(stream, &steps);
    }

    pub(super) fn overwrite(&mut self) {
        let ids = self.ids_near_the_live();
        let tags: Vec<u64> = ids.iter().map(|_| self.random.random()).collect();
        let rewards: Vec<f32> = tags.iter().map(|tag| (tag % 9) as f32).collect();
        let (has_rewards, mut live) = (self.random.random(), 0);
        for ((&id, &tag), &reward) in ids.iter().zip(&tags).zip(&rewards) {
            if let Some(step) = self.model.steps.get_mut(id as usize).filter(|step| step.is_live) {
                (step.state, step.reward) = (tag, if has_rewards { reward } else { step.reward });
                live += 1;
            }
        }
        let updated = contents::overwrite(&tags, self.is_ragged, |values| {
            self.table()
                .update(&ids, &if has_rewards { values.with("reward", &rewards) } else { values })
        });
        assert_eq!(updated.ok(), self.table().schema().unwrap().map(|_| live));
    }

    pub(super) fn add_vector(&mut self) {
        let streams = self.random.random_range(0..2)..STREAMS;
        let given = (self.random.random_bool(0.8), self.random.random());
        let has_fillers = self.random.random_bool(0.8);
        let first = self.model.steps.len() as u64;
        let (mut steps, mut mask) = (Vec::new(), Vec::new());
        for stream in streams.clone() {
            let mut step = self.random_step(self.model.announced(stream), given);
            let is_wanted = self.random.random_bool(0.8);
            if self.model.fillers_due.remove(&stream) && has_fillers {
                (step.terminated, step.truncated) = (false, false);
            } else if is_wanted {
                self.model.write(stream, &[step.clone()]);
            }
            if has_fillers && (step.terminated || step.truncated) {
                self.model.fillers_due.insert(stream);
            }
            steps.push(step);
            mask.push(is_wanted);
        }
        let mode = if has_fillers { Autoreset::NextStep } else { Autoreset::SameStep };
        let ids = contents::write(streams.start, &steps, self.is_ragged, |steps| {
            self.table().add_vector(steps, mode, Some(&mask))
        });
        assert_eq!(ids.unwrap(), first..self.model.steps.len() as u64);
    }
}
