//! Windows in which each field has its own offsets from the drawn step.

use super::selection::{Content, Output};
use super::window::Successors;
use crate::column::NO_ROW;
use crate::data::schema::is_within;
use crate::data::{Array, DType, memory};
use crate::error::{Result, bail};
use crate::index::{Episodes, Rule};

#[derive(Clone, Copy, Debug)]
pub(crate) struct FieldWindows<'a> {
    /// A name stands for a field, or for all that are nested under it.
    pub offsets: &'a [(String, Vec<i64>)],
    pub pads_with_zeros: bool,
}

#[derive(Debug)]
pub(super) struct FieldWindow {
    pub name: String,
    pub offsets: Vec<i64>,
    pads_with_zeros: bool,
    /// Whether it is of next values, which a last step may not have.
    is_next: bool,
    /// Whether it is of next values or flags.
    needs_successors: bool,
}

/// One window's steps, for every sample.
pub(super) struct Located {
    pub steps: Vec<u64>,
    pub next: Successors,
    pub mask: Array,
}

impl FieldWindows<'_> {
    /// Gives each output the window with the longest name that covers it.
    pub(super) fn apply(&self, outputs: &mut [(String, Output)]) -> Result<Vec<FieldWindow>> {
        for (name, output) in outputs.iter_mut() {
            let covering = self.offsets.iter().enumerate().filter(|(_, w)| is_within(name, &w.0));
            if let Some((number, (_, offsets))) = covering.max_by_key(|(_, w)| w.0.len()) {
                output.window = Some(number);
                output.shape.insert(0, offsets.len());
            }
        }
        let window = |(number, (name, offsets)): (usize, &(String, Vec<i64>))| {
            let contents =
                || outputs.iter().filter(|o| o.1.window == Some(number)).map(|o| o.1.content);
            if contents().next().is_none() {
                let known: Vec<_> = outputs.iter().map(|output| &output.0).collect();
                bail!(InvalidInput, "the window {name:?} is of no field of the batch, {known:?}");
            }
            Ok(FieldWindow {
                name: name.clone(),
                offsets: offsets.clone(),
                pads_with_zeros: self.pads_with_zeros,
                is_next: contents().any(|content| matches!(content, Content::Next(_))),
                needs_successors: contents().any(|content| !matches!(content, Content::Current(_))),
            })
        };
        self.offsets.iter().enumerate().map(window).collect()
    }
}

impl FieldWindow {
    /// Makes `rule` ask for every step of the episode that this window reaches.
    pub fn widen(&self, rule: Rule) -> Rule {
        let steps = |offset: i64| offset.clamp(0, u32::MAX.into()) as u32;
        self.offsets.iter().fold(rule, |rule, &offset| Rule {
            behind: rule.behind.max(steps(offset.saturating_neg())),
            ahead: rule.ahead.max(steps(offset)),
            ahead_without_next: (rule.ahead_without_next)
                .max(steps(offset.saturating_add(self.is_next.into()))),
            ..rule
        })
    }

    pub fn locate(&self, starts: &[u64], episodes: &Episodes) -> Result<Located> {
        starts.iter().for_each(|&start| episodes.prefetch_membership(start));
        let len = self.offsets.len();
        let mut steps = memory::zeroed(starts.len() * len)?;
        let mut mask = Array::try_zeroed_rows(DType::Bool, starts.len(), &[len])?;
        let rule = Rule { needs_next: self.is_next, ..Rule::ANY_STEP };
        let rows = steps.chunks_exact_mut(len).zip(mask.bytes_mut().chunks_exact_mut(len));
        for (&start, (steps, mask)) in starts.iter().zip(rows) {
            let (stretch, index) = episodes.stretch_of(start);
            let (episode, first) = (episodes.episode(stretch.episode), i64::from(stretch.first));
            let usable = i64::from(rule.usable(&stretch.outline));
            let (index, last) = (i64::from(index) - first, (usable - 1).max(0));
            for ((step, is_real), offset) in
                steps.iter_mut().zip(mask.iter_mut()).zip(&self.offsets)
            {
                *is_real = (-index..usable - index).contains(offset).into();
                *step = (first + index + (*offset).max(-index).min(last - index)) as u64;
            }
            episodes.indexes_to_steps(episode, steps);
            if self.pads_with_zeros {
                let padding = steps.iter_mut().zip(mask).filter(|(_, is_real)| **is_real == 0);
                padding.for_each(|(step, _)| *step = NO_ROW);
            }
        }
        let next = if self.needs_successors {
            Successors::of(&steps, episodes)?
        } else {
            Successors::default()
        };
        Ok(Located { steps, next, mask })
    }
}
