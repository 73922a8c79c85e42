//! The one reader: it follows a plan's routes, and fills the arrays. It starts with what needs the
//! table, and finishes without it, since the rows that are not in memory may wait for the disk.

use std::sync::Arc;

use smallvec::SmallVec;

use super::hindsight::discounted_sum;
use super::plan::route::{DRAWN, Located, Route, RouteId, real_len};
use super::plan::{Content, Plan, PlannedArray, Relabelling};
use super::whole::WholeEpisodes;
use crate::index::{Episodes, Index};
use crate::model::cast::Number;
use crate::model::limits::check_batch;
use crate::model::{
    Array, Batch, Context, DType, End, Field, IdSpace, MAX_STEPS, Result, image, memory,
};
use crate::storage::{Cursor, Fetch, Gather, NO_ROW, Rows, Storage};

/// A batch with more bytes of strings is read twice: to measure them, and then to copy them.
const UNMEASURED_STRING_BYTES: usize = 32 << 20;
/// What a string takes in a language such as Python, besides its contents.
const STRING_OBJECT_BYTES: usize = 64;

/// A batch that has all that it needs of its table.
pub(crate) struct Unfinished {
    /// One for each of the plan's routes. Those that give the batch's ids have ids for steps.
    located: SmallVec<[Located; 2]>,
    arrays: Vec<Array>,
    fetch: Fetch,
    /// The bytes of the strings that have been copied.
    string_bytes: usize,
    /// The array and the cell of each step that begins an episode, where a field has that name.
    firsts: Vec<(usize, usize)>,
    /// If there are frames to decode, the threads and the cache for that.
    storage: Option<Arc<Storage>>,
    padding_id: u64,
    whole: Option<WholeEpisodes>,
}

/// One batch on its way, while the table is held.
struct Reading<'a> {
    plan: &'a Plan,
    rows: &'a Rows,
    episodes: &'a Episodes,
    ids: IdSpace,
    located: SmallVec<[Located; 2]>,
}

impl Plan {
    /// Starts reading the samples of the `drawn` steps, which fit the plan's rule and the size limit.
    /// `cursor` is the sampler's when they were drawn, and decides their goals.
    pub(crate) fn start(
        &self,
        (rows, index, ids): (&Rows, &Index, IdSpace),
        drawn: Vec<u64>,
        cursor: &Cursor,
    ) -> Result<Unfinished> {
        let episodes = &index.episodes;
        let (drawn, whole) = match self.rule.is_whole {
            true => {
                WholeEpisodes::from_firsts(&drawn, self, episodes).map(|(a, b)| (a, Some(b)))?
            }
            false => (drawn, None),
        };
        self.recycler.limit_to(self.size(drawn.len()).bytes as usize);
        let mut reading = Reading { plan: self, rows, episodes, ids, located: SmallVec::new() };
        reading.located.push(drawn.into());
        for (id, (route, _)) in self.routes.iter().enumerate().skip(1) {
            reading.located.push(reading.locate((id, route), index, cursor)?);
        }
        reading.start(whole)
    }

    /// Has `fill` copy values, and returns the bytes of strings with those that were `copied`
    /// before. Many strings are only measured the first time.
    #[inline]
    fn fill_within_limits(
        &self,
        (samples, copied): (usize, usize),
        arrays: &mut [Array],
        mut fill: impl FnMut(&mut [Array]) -> Result<()>,
    ) -> Result<usize> {
        let string_arrays = self.outputs.iter().filter(|output| output.has_items()).count();
        let Some(ration) = UNMEASURED_STRING_BYTES.checked_div(string_arrays) else {
            return fill(arrays).map(|()| 0);
        };
        let strings = arrays.iter_mut().zip(&self.outputs).filter(|(_, output)| output.has_items());
        strings.for_each(|(array, _)| array.ration(ration));
        fill(arrays)?;
        let asked = arrays.iter_mut().map(|array| array.end_ration(ration));
        let (added, most) = asked.fold((0, 0), |(total, most), one| (total + one, one.max(most)));
        let (size, total) = (self.size(samples), copied + added);
        check_batch(samples, size.steps, size.bytes + total as u64)?;
        // A caller copies strings into its own, when it is too late to put the sampler back.
        let count: usize = arrays.iter().map(|array| array.items().len()).sum();
        let needed = total + count * STRING_OBJECT_BYTES + if most <= ration { 0 } else { added };
        memory::check(needed).at(|| format!("a batch of {samples}"))?;
        if most <= ration { Ok(total) } else { fill(arrays).map(|()| total) }
    }
}

impl PlannedArray {
    fn field(&self) -> Option<usize> {
        match self.content {
            Content::Field(field) | Content::Return(field) => Some(field),
            Content::IsFirst(stored) => stored,
            _ => None,
        }
    }
}

impl Reading<'_> {
    fn samples(&self) -> usize {
        self.located[DRAWN].steps.len()
    }

    fn locate(
        &self,
        (id, route): (RouteId, &Route),
        index: &Index,
        cursor: &Cursor,
    ) -> Result<Located> {
        let Self { plan, episodes, located, .. } = self;
        match (route, &plan.relabelling) {
            (Route::Along(from, axis), _) => {
                axis.locate(&located[*from].steps, episodes, plan.episodes.as_deref())
            }
            (&Route::Horizon(lookaheads), _) => {
                located[lookaheads].horizons(plan.last_axis(lookaheads))
            }
            (&Route::Next(from), _) => located[from].next(episodes),
            (&Route::NextStack { stacks, next }, _) => {
                located[next].after_stacks(&located[stacks].steps, plan.last_axis(id))
            }
            (Route::Goal(from, goal, number), _) => {
                let pool = plan.goal_pool.as_deref();
                goal.pick(&located[*from].steps, (index, pool), (*number, cursor))
            }
            (&Route::Relabel(from), Some(Relabelling { hindsight, .. })) => {
                let steps = (&located[from].steps[..], plan.last_axis(from));
                hindsight.pick(steps, &plan.rule, episodes, cursor).map(Located::from)
            }
            _ => Ok(Located::default()),
        }
    }

    fn start(mut self, whole: Option<WholeEpisodes>) -> Result<Unfinished> {
        let (plan, rows, mut fetch, mut firsts) =
            (self.plan, self.rows, Fetch::default(), Vec::new());
        let mut arrays = Vec::with_capacity(plan.outputs.len());
        for output in &plan.outputs {
            arrays.push(self.blank(output)?);
        }
        let string_bytes = plan.fill_within_limits((self.samples(), 0), &mut arrays, |arrays| {
            let mut stored = SmallVec::<[Gather; 8]>::new();
            for (array, (output, out)) in plan.outputs.iter().zip(arrays).enumerate() {
                let Located { steps, finals, pending, .. } = &self.located[output.route];
                if let Some(field) = output.field() {
                    stored.push(Gather { field, array, steps, finals, pending, out });
                }
            }
            rows.gather(&mut stored).map(|left| fetch = left)
        })?;
        for (number, (output, array)) in plan.outputs.iter().zip(&mut arrays).enumerate() {
            let steps = self.located[output.route].steps.iter();
            match output.content {
                Content::Id => {
                    write_numbers(array, steps.map(|&step| Number::Int(self.id_of(step).into())))
                }
                Content::IsFirst(_) => {
                    let is_first = |(_, step): &(usize, &u64)| {
                        **step != NO_ROW && self.episodes.is_first(**step)
                    };
                    let mut cells = steps.enumerate().filter(is_first);
                    cells.try_for_each(|(cell, _)| memory::push(&mut firsts, (number, cell)))?;
                }
                _ => {}
            }
        }
        for route in [DRAWN].into_iter().chain(plan.slice.map(|slice| slice.0)) {
            let steps = &mut self.located[route].steps;
            self.episodes.step_ids.rename(steps);
            // Padding stays as it is, since all its bits are set.
            let ids = self.ids;
            steps.iter_mut().for_each(|step| *step = ids.id(*step));
        }
        let decodes = !plan.leaves_encoded && plan.outputs.iter().any(|o| o.frames.is_some());
        let storage = decodes.then(|| rows.storage.clone());
        let (padding_id, located) = (self.id_of(NO_ROW), self.located);
        Ok(Unfinished { located, arrays, fetch, string_bytes, firsts, storage, padding_id, whole })
    }

    /// An array that is zero wherever the stored rows will not fill it.
    #[inline]
    fn blank(&self, output: &PlannedArray) -> Result<Array> {
        let steps = &self.located[output.route].steps[..];
        match (output.content, output.field()) {
            _ if let Some((field, _)) = &output.frames => match field.is_encoded {
                true => Array::try_zeroed_rows(DType::Bytes, steps.len(), &[]),
                false => Array::try_zeroed_rows(field.dtype, steps.len(), &field.shape),
            },
            // A return starts out as its lookahead's rewards, and is summed afterwards.
            (Content::Return(field), _) => {
                let Field { dtype, shape, .. } = &self.rows.schema().stored()[field];
                Array::try_zeroed_rows(*dtype, steps.len(), shape)
            }
            (_, Some(_)) => {
                let searched = if steps.contains(&NO_ROW) { steps } else { &[] };
                let blanks = (0..searched.len()).filter(|&cell| steps[cell] == NO_ROW);
                let outline = (output.dtype, self.samples(), &output.shape[..]);
                Array::reusing(&self.plan.recycler, outline, (steps.len(), blanks))
            }
            (_, None) => Array::try_zeroed_rows(output.dtype, self.samples(), &output.shape),
        }
    }

    #[inline]
    fn id_of(&self, step: u64) -> u64 {
        self.ids.id(self.episodes.step_ids.id_of(step).min(MAX_STEPS))
    }
}

impl Unfinished {
    fn samples(&self) -> usize {
        self.located[DRAWN].steps.len()
    }

    /// `plan` is the one that has started it.
    pub fn finish(mut self, plan: &Plan) -> Result<Batch> {
        let (mut arrays, so_far) =
            (std::mem::take(&mut self.arrays), (self.samples(), self.string_bytes));
        plan.fill_within_limits(so_far, &mut arrays, |arrays| self.fetch.finish(arrays))?;
        self.fetch = Fetch::default();
        for (output, array) in plan.outputs.iter().zip(&mut arrays) {
            self.compute(plan, output, array)?;
        }
        for &(number, cell) in &self.firsts {
            let dtype = plan.outputs[number].dtype;
            let size = dtype.size().unwrap_or(1);
            Number::Int(1).write(dtype, &mut arrays[number].bytes_mut()[cell * size..][..size]);
        }
        if let Some(storage) = &self.storage {
            self.decode_frames(plan, storage, &mut arrays)?;
        }
        self.into_batch(plan, arrays)
    }

    /// Adds what follows from the routes and from the stored values.
    fn compute(&self, plan: &Plan, output: &PlannedArray, array: &mut Array) -> Result<()> {
        let (Located { steps, ends, .. }, gamma) = (&self.located[output.route], plan.gamma);
        let lookaheads = || steps.chunks_exact(plan.last_axis(output.route));
        let mut flag = |is_set: &dyn Fn(End) -> bool| {
            let flags = array.bytes_mut();
            ends.iter().for_each(|&(cell, end)| flags[cell] = is_set(end).into());
        };
        match output.content {
            Content::Field(_) | Content::Id | Content::IsFirst(_) => {}
            Content::Terminated => flag(&|end| end.terminated),
            Content::Truncated { is_as_written } => {
                flag(&|end| end.truncated || !(is_as_written || end.terminated))
            }
            Content::IsReal => {
                write_numbers(array, steps.iter().map(|&step| Number::Int((step != NO_ROW).into())))
            }

            Content::Discount => {
                let discount = |lookahead: &[u64]| {
                    (0..real_len(lookahead))
                        .fold(f64::from(lookahead[0] != NO_ROW), |all, _| all * gamma)
                };
                let mut all: Vec<f64> = memory::collect(lookaheads().map(discount))?;
                let ends = self.located[plan.lookahead_ends].ends.iter();
                ends.filter(|end| end.1.terminated).for_each(|end| all[end.0] = 0.0);
                write_numbers(array, all.into_iter().map(Number::Float));
            }
            Content::Return(_) => {
                let sums = Array::try_zeroed_rows(output.dtype, self.samples(), &output.shape)?;
                let rewards = std::mem::replace(array, sums);
                let (dtype, bytes) = (rewards.dtype(), rewards.as_bytes());
                let (size, elements) =
                    (dtype.size().unwrap_or(0), rewards.shape()[1..].iter().product());
                let reward =
                    |index: usize| Number::read(dtype, &bytes[index * size..][..size]).to_f64();
                let sums = lookaheads().enumerate().flat_map(|(number, lookahead)| {
                    let rows =
                        number * lookahead.len()..number * lookahead.len() + real_len(lookahead);
                    let each = move |element| {
                        rows.clone().map(move |row| reward(row * elements + element))
                    };
                    (0..elements)
                        .map(move |element| Number::Float(discounted_sum(each(element), gamma)))
                });
                write_numbers(array, sums);
            }
        }
        Ok(())
    }

    /// Replaces each array of stored frames by its pixels.
    #[cold]
    fn decode_frames(&self, plan: &Plan, storage: &Storage, arrays: &mut [Array]) -> Result<()> {
        let mut all = Vec::new();
        for (output, array) in plan.outputs.iter().zip(arrays) {
            let Some(frames) = &output.frames else { continue };
            let outline = (output.dtype, self.samples(), &output.shape[..]);
            let pixels = Array::reusing(&plan.recycler, outline, (1, std::iter::empty()))?;
            all.push((frames, std::mem::replace(array, pixels), array));
        }
        let cache = &storage.cache;
        let kept = plan.keeps_frames.then(|| (&cache.frames, cache.room_for_frames()));
        let frames = all.iter_mut().map(|((field, rendering), stored, out)| image::Frames {
            field,
            rendering: *rendering,
            stored,
            out,
        });
        storage.workers.run(|| image::decode_all(frames, kept))
    }

    /// Writes the new goals over the desired ones, and returns which samples have got any.
    fn relabel(
        &self,
        plan: &Plan,
        relabelling: &Relabelling,
        arrays: &mut Vec<Array>,
    ) -> Result<Vec<bool>> {
        let (goal_steps, Some(goals)) = (&self.located[relabelling.goal_steps].steps, arrays.pop())
        else {
            return Ok(Vec::new());
        };
        let outputs = plan.outputs.iter().zip(arrays);
        for (output, array) in
            outputs.filter(|(o, _)| o.content == Content::Field(relabelling.desired))
        {
            let steps = &self.located[output.route].steps;
            // A next value that has no step is padding only if the step before it is.
            let before = match plan.routes[output.route].0 {
                Route::Next(from) | Route::NextStack { stacks: from, .. } => {
                    &self.located[from].steps
                }
                _ => steps,
            };
            let each = steps.len() / goal_steps.len().max(1);
            memory::check(if goals.items().is_empty() { 0 } else { each * goals.size() })?;
            for cell in (0..steps.len()).filter(|&cell| steps[cell].min(before[cell]) != NO_ROW) {
                if goal_steps[cell / each] != NO_ROW {
                    array.set_row(cell, goals.cell(cell / each, goal_steps.len()));
                }
            }
        }
        let firsts = goal_steps.iter().step_by(plan.last_axis(relabelling.goal_steps));
        Ok(firsts.map(|&goal| goal != NO_ROW).collect())
    }

    fn into_batch(mut self, plan: &Plan, arrays: Vec<Array>) -> Result<Batch> {
        let mut batch = Batch::new(plan.names.clone(), arrays);
        if let Some(relabelling) = &plan.relabelling {
            batch.relabelled = Some(self.relabel(plan, relabelling, &mut batch.arrays)?);
            let inputs = batch.arrays.drain(plan.names.len()..);
            batch.reward_inputs = relabelling.reward_inputs.iter().cloned().zip(inputs).collect();
            // Setting the rewards copies the rows.
            memory::check(batch.bytes())?;
        }
        for (name, route) in &plan.masks {
            let mut mask =
                Array::try_zeroed_rows(DType::Bool, self.samples(), &plan.routes[*route].1)?;
            mask.bytes_mut().copy_from_slice(&self.located[*route].mask);
            batch.masks.insert(name.clone(), mask);
        }
        if let Some((route, is_padded)) = plan.slice {
            let is_real = self.located[route].steps.iter().map(|&step| step != NO_ROW);
            batch.mask = is_padded.then(|| memory::collect(is_real)).transpose()?;
            let ids = batch.step_ids.insert(std::mem::take(&mut self.located[route].steps));
            if is_padded {
                ids.iter_mut().filter(|id| **id == NO_ROW).for_each(|id| *id = self.padding_id);
            }
        }
        batch.ids = std::mem::take(&mut self.located[DRAWN].steps);
        self.whole.into_iter().for_each(|whole| whole.describe(&mut batch));
        Ok(batch)
    }
}

fn write_numbers(array: &mut Array, numbers: impl Iterator<Item = Number>) {
    let dtype = array.dtype();
    let mut cells = array.bytes_mut().chunks_exact_mut(dtype.size().unwrap_or(1));
    // Zipping would step through nested iterators one item at a time, which is slower.
    numbers.for_each(|number| cells.next().into_iter().for_each(|cell| number.write(dtype, cell)));
}
