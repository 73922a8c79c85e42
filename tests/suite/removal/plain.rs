//! A table as a list that never forgets, in which removing a step only marks it.

use replaydb::{Batch, Remover, SamplerOptions, SliceBy};

use crate::support::values;

#[derive(Clone, Debug, Default)]
pub struct Row {
    pub id: u64,
    pub observation: i64,
    pub next: i64,
    pub state: i64,
    pub episode: usize,
    pub terminated: bool,
    pub is_cut: bool,
    pub priority: f32,
    pub touched: u64,
    pub times_sampled: u32,
    pub is_live: bool,
    /// Its neighbours on its stream, as positions in the list.
    pub before: Option<usize>,
    pub after: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Transition,
    Slice,
    SliceByEpisode,
    Padded,
    Across,
    Stack,
    NStep,
    Offsets,
}

pub const KINDS: [Kind; 8] = {
    use Kind::*;
    [Transition, Slice, SliceByEpisode, Padded, Across, Stack, NStep, Offsets]
};
const SPAN: usize = 3;

impl Kind {
    pub fn options(self) -> SamplerOptions {
        let (options, sliced) = (SamplerOptions::new(), SamplerOptions::new().slice_length(SPAN));
        match self {
            Self::Transition => options,
            Self::Slice => sliced,
            Self::SliceByEpisode => sliced.slice_by(SliceBy::Episode),
            Self::Padded => sliced.pad(true).frame_stack(2).fields(["state"]),
            Self::Across => sliced.across_episodes(true),
            Self::Stack => options.frame_stack(SPAN),
            Self::NStep => options.n_step(SPAN, 1.0),
            Self::Offsets => options.window("observation", [-2, 0, 2]),
        }
    }
}

#[derive(Clone, Default)]
pub struct Plain {
    pub rows: Vec<Row>,
    pub gives_next: bool,
}

impl Plain {
    pub fn live(&self) -> impl DoubleEndedIterator<Item = usize> {
        (0..self.rows.len()).filter(|&at| self.rows[at].is_live)
    }

    /// The first of `among` in an order that does not depend on chance.
    pub fn first(
        &self,
        order: Remover,
        mut among: impl DoubleEndedIterator<Item = usize>,
    ) -> Option<usize> {
        let rank = |sign: i64| {
            move |at: &usize| (sign * self.rows[*at].priority as i64, self.rows[*at].touched)
        };
        match order {
            Remover::Lifo => among.next_back(),
            Remover::MinHeap => among.min_by_key(rank(1)),
            Remover::MaxHeap => among.min_by_key(rank(-1)),
            _ => among.next(),
        }
    }

    fn in_episode(&self, at: usize, other: Option<usize>) -> Option<usize> {
        other.filter(|&other| self.rows[other].episode == self.rows[at].episode)
    }

    fn earlier(&self, at: usize) -> Option<usize> {
        self.in_episode(at, self.rows[at].before)
    }

    fn later(&self, at: usize) -> Option<usize> {
        self.in_episode(at, self.rows[at].after)
    }

    pub fn has_next(&self, at: usize) -> bool {
        self.gives_next || self.later(at).is_some() || self.rows[at].terminated
    }

    fn next_of(&self, at: usize) -> i64 {
        let row = &self.rows[at];
        if self.gives_next || self.later(at).is_some() { row.next } else { row.observation }
    }

    /// Up to `SPAN` live steps from `at` on.
    fn walk(&self, at: usize, step: impl Fn(usize) -> Option<usize>) -> Vec<usize> {
        let all = std::iter::successors(Some(at), |&at| step(at));
        all.take_while(|&at| self.rows[at].is_live).take(SPAN).collect()
    }

    fn has_stack(&self, at: usize, depth: usize) -> bool {
        std::iter::successors(Some(at), |&at| self.earlier(at))
            .take(depth)
            .all(|at| self.rows[at].is_live)
    }

    pub fn can_draw(&self, kind: Kind, at: usize) -> bool {
        let is_slice = self.walk(at, |at| self.later(at)).len() == SPAN;
        let last = &self.rows[*self.walk(at, |at| self.later(at)).last().unwrap_or(&at)];
        let is_known_ahead = is_slice || last.terminated || last.is_cut;
        match kind {
            Kind::Transition | Kind::NStep => self.has_next(at),
            Kind::Slice | Kind::SliceByEpisode => is_slice,
            Kind::Padded => {
                let follows_a_start =
                    self.earlier(at).is_some_and(|earlier| self.has_stack(earlier, 2));
                self.has_stack(at, 2) && is_known_ahead && (is_slice || !follows_a_start)
            }
            Kind::Across => self.walk(at, |at| self.rows[at].after).len() == SPAN,
            Kind::Stack => self.has_next(at) && self.has_stack(at, SPAN),
            Kind::Offsets => self.has_stack(at, SPAN) && is_known_ahead,
        }
    }

    pub fn eligible(&self, kind: Kind) -> u64 {
        let is_first = |&at: &usize| self.walk(at, |at| self.earlier(at)).len() == 1;
        let drawable = self.live().filter(|&at| self.can_draw(kind, at));
        drawable.filter(|at| kind != Kind::SliceByEpisode || is_first(at)).count() as u64
    }

    /// The steps of each episode that can be drawn whole, oldest first.
    pub fn whole_episodes(&self) -> Vec<Vec<usize>> {
        let firsts = self.live().filter(|&at| self.earlier(at).is_none());
        let all =
            firsts.map(|at| Vec::from_iter(std::iter::successors(Some(at), |&at| self.later(at))));
        all.filter(|steps| {
            let last = &self.rows[steps[steps.len() - 1]];
            (last.terminated || last.is_cut) && steps.iter().all(|&at| self.rows[at].is_live)
        })
        .collect()
    }

    /// Returns the steps of the batch's episodes.
    pub fn check_whole(&self, batch: &Batch) -> Vec<usize> {
        let (all, offsets) = (self.whole_episodes(), batch.offsets.as_ref().unwrap());
        let mut shown = Vec::new();
        for (number, first) in batch.ids.iter().map(|&id| self.find(id)).enumerate() {
            let steps = all.iter().find(|steps| steps[0] == first).unwrap();
            assert_eq!(offsets[number], shown.len() as u64);
            shown.extend_from_slice(steps);
        }
        assert_eq!(offsets[batch.len()..], [shown.len() as u64]);
        assert_eq!(batch.step_ids, Some(shown.iter().map(|&at| self.rows[at].id).collect()));
        assert_eq!(batch.get("next_observation").is_some(), self.gives_next);
        self.check_values(batch, &shown);
        shown
    }

    pub fn find(&self, id: u64) -> usize {
        self.rows
            .binary_search_by_key(&id, |row| row.id)
            .ok()
            .filter(|&at| self.rows[at].is_live)
            .unwrap()
    }

    pub fn check_stored(&self, batch: &Batch) {
        assert_eq!(batch.ids, Vec::from_iter(self.live().map(|at| self.rows[at].id)));
        if !batch.is_empty() {
            self.check_values(batch, &Vec::from_iter(self.live()));
        }
    }

    pub fn check_values(&self, batch: &Batch, steps: &[usize]) {
        let of =
            |value: fn(&Row) -> i64| Vec::from_iter(steps.iter().map(|&at| value(&self.rows[at])));
        assert_eq!(values::<i64>(batch, "observation"), of(|row| row.observation));
        assert_eq!(values::<i64>(batch, "state"), of(|row| row.state));
        let notes =
            of(|row| row.observation).into_iter().map(|number| number.to_string().into_bytes());
        assert_eq!(batch.get("note").unwrap().items(), Vec::from_iter(notes));
        if self.gives_next {
            assert_eq!(values::<i64>(batch, "next_observation"), of(|row| row.next));
        }
    }

    pub fn check_batch(&self, kind: Kind, batch: &Batch) {
        for (number, at) in batch.ids.iter().map(|&id| self.find(id)).enumerate() {
            assert!(self.can_draw(kind, at), "{kind:?} drew {:?}", self.rows[at]);
            let part = |name| {
                let all = values::<i64>(batch, name);
                all.chunks(all.len() / batch.len()).nth(number).unwrap().to_vec()
            };
            let observed =
                |all: &[usize]| Vec::from_iter(all.iter().map(|&at| self.rows[at].observation));
            let (ahead, behind) =
                (self.walk(at, |at| self.later(at)), self.walk(at, |at| self.earlier(at)));
            let check_ending = |last: usize| {
                assert_eq!(part("next_observation").last(), Some(&self.next_of(last)));
                let flags =
                    ["terminated", "truncated"].map(|flag| values::<bool>(batch, flag)[number]);
                assert_eq!(flags, [self.rows[last].terminated, self.rows[last].is_cut]);
            };
            match kind {
                Kind::Transition => check_ending(at),
                Kind::Slice | Kind::SliceByEpisode => {
                    assert_eq!(part("observation"), observed(&ahead))
                }
                Kind::Padded => {
                    let states = ahead.iter().map(|&at| self.rows[at].state).chain([0; SPAN]);
                    assert_eq!(part("state"), Vec::from_iter(states.take(SPAN)));
                }
                Kind::Across => {
                    assert_eq!(
                        part("observation"),
                        observed(&self.walk(at, |at| self.rows[at].after))
                    );
                }
                Kind::Stack => {
                    let frames = (0..SPAN).rev().map(|back| behind[back.min(behind.len() - 1)]);
                    assert_eq!(part("observation"), observed(&Vec::from_iter(frames)));
                    check_ending(at);
                }
                Kind::NStep => {
                    let steps: Vec<usize> =
                        ahead.into_iter().filter(|&at| self.has_next(at)).collect();
                    assert_eq!(values::<f32>(batch, "reward")[number], steps.len() as f32);
                    check_ending(steps[steps.len() - 1]);
                }
                Kind::Offsets => {
                    let ends = [behind[behind.len() - 1], at, ahead[ahead.len() - 1]];
                    assert_eq!(part("observation"), observed(&ends));
                    let mask =
                        &batch.masks["observation"].as_slice::<bool>().unwrap()[3 * number..][..3];
                    assert_eq!(mask, [behind.len() == SPAN, true, ahead.len() == SPAN]);
                }
            }
        }
    }
}
