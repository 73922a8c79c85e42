//! The one reader: it follows a plan's routes, and fills the arrays.

use smallvec::SmallVec;

use super::hindsight::discounted_sum;
use super::plan::route::{DRAWN, Located, Route, RouteId, real_len};
use super::plan::{Content, Plan, PlannedArray, Relabelling};
use crate::index::Episodes;
use crate::model::cast::Number;
use crate::model::limits::check_batch;
use crate::model::{
    Array, Batch, Context, DType, End, Field, IdSpace, MAX_STEPS, Result, image, memory,
};
use crate::storage::{Cursor, Gather, NO_ROW, Rows};

/// A batch with more bytes of strings is read twice: to measure them, and then to copy them.
const UNMEASURED_STRING_BYTES: usize = 32 << 20;
/// What a string takes in a language such as Python, besides its contents.
const STRING_OBJECT_BYTES: usize = 64;

/// One batch on its way.
struct Reading<'a> {
    plan: &'a Plan,
    rows: &'a Rows,
    episodes: &'a Episodes,
    ids: IdSpace,
    /// One for each of the plan's routes.
    located: SmallVec<[Located; 2]>,
}

impl Plan {
    /// Reads the samples of the `drawn` steps, which fit the plan's rule and the size limit.
    /// `cursor` is the sampler's when they were drawn, and decides their goals.
    pub(crate) fn read(
        &self,
        (rows, episodes, ids): (&Rows, &Episodes, IdSpace),
        drawn: Vec<u64>,
        cursor: &Cursor,
    ) -> Result<Batch> {
        self.recycler.limit_to(self.size(drawn.len()).bytes as usize);
        let mut reading = Reading { plan: self, rows, episodes, ids, located: SmallVec::new() };
        reading.located.push(drawn.into());
        for (id, (route, _)) in self.routes.iter().enumerate().skip(1) {
            reading.located.push(reading.locate(id, route, cursor)?);
        }
        let arrays = reading.fill_within_limits()?;
        reading.into_batch(arrays)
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

    fn locate(&self, id: RouteId, route: &Route, cursor: &Cursor) -> Result<Located> {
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
            (&Route::Goal(from), Some(Relabelling { hindsight, .. })) => {
                let steps = (&located[from].steps[..], plan.last_axis(from));
                hindsight.pick(steps, &plan.rule, episodes, cursor).map(Located::from)
            }
            _ => Ok(Located::default()),
        }
    }

    fn fill_within_limits(&self) -> Result<Vec<Array>> {
        let string_arrays = self.plan.outputs.iter().filter(|o| o.dtype.size().is_none()).count();
        let Some(ration) = UNMEASURED_STRING_BYTES.checked_div(string_arrays) else {
            return self.fill(None);
        };
        let (samples, size) = (self.samples(), self.plan.size(self.samples()));
        let place = || format!("a batch of {samples}");
        let mut arrays = self.fill(Some(ration))?;
        let asked = arrays.iter_mut().map(|array| array.end_ration(ration));
        let (total, most) = asked.fold((0, 0), |(total, most), one| (total + one, one.max(most)));
        check_batch(samples, size.steps, size.bytes + total as u64)?;
        // A caller copies strings into its own, when it is too late to put the sampler back.
        let strings: usize = arrays.iter().map(|array| array.items().len()).sum();
        let copied = total + strings * STRING_OBJECT_BYTES;
        if most <= ration {
            return memory::check(copied).at(place).map(|()| arrays);
        }
        drop(arrays);
        memory::check(size.bytes as usize + total + copied).at(place)?;
        self.fill(None)
    }

    fn fill(&self, ration: Option<usize>) -> Result<Vec<Array>> {
        let outputs = &self.plan.outputs;
        let mut arrays = Vec::with_capacity(outputs.len());
        for output in outputs {
            let array = arrays.push_mut(self.blank(output)?);
            if let (Some(bytes), None) = (ration, output.dtype.size()) {
                array.ration(bytes);
            }
        }
        let mut stored = SmallVec::<[Gather; 8]>::new();
        for (output, out) in outputs.iter().zip(&mut arrays) {
            let Located { steps, finals, pending, .. } = &self.located[output.route];
            if let Some(field) = output.field() {
                stored.push(Gather { field, steps, finals, pending, out });
            }
        }
        self.rows.gather(&mut stored)?;
        drop(stored);
        for (output, array) in outputs.iter().zip(&mut arrays) {
            self.compute(output, array)?;
        }
        if outputs.iter().any(|output| output.is_encoded) {
            self.rows.storage.workers.run(|| self.decode_images(&mut arrays))?;
        }
        Ok(arrays)
    }

    /// An array that is zero wherever the stored rows will not fill it.
    #[inline]
    fn blank(&self, output: &PlannedArray) -> Result<Array> {
        let steps = &self.located[output.route].steps[..];
        match (output.content, output.field()) {
            _ if output.is_encoded => Array::try_zeroed_rows(DType::Bytes, steps.len(), &[]),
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

    /// Adds what is not stored in rows.
    fn compute(&self, output: &PlannedArray, array: &mut Array) -> Result<()> {
        let (Located { steps, ends, .. }, gamma) = (&self.located[output.route], self.plan.gamma);
        let lookaheads = || steps.chunks_exact(self.plan.last_axis(output.route));
        let mut flag = |is_set: &dyn Fn(End) -> bool| {
            let flags = array.bytes_mut();
            ends.iter().for_each(|&(cell, end)| flags[cell] = is_set(end).into());
        };
        match output.content {
            Content::Field(_) => {}
            Content::Terminated => flag(&|end| end.terminated),
            Content::Truncated { is_as_written } => {
                flag(&|end| end.truncated || !(is_as_written || end.terminated))
            }
            Content::IsReal => {
                write_numbers(array, steps.iter().map(|&step| Number::Int((step != NO_ROW).into())))
            }
            Content::Id => {
                write_numbers(array, steps.iter().map(|&step| Number::Int(self.id_of(step).into())))
            }
            Content::IsFirst(_) => {
                let cells = array.bytes_mut().chunks_exact_mut(output.dtype.size().unwrap_or(1));
                let is_first = |step| step != NO_ROW && self.episodes.is_first(step);
                let firsts = cells.zip(steps).filter(|(_, step)| is_first(**step));
                firsts.for_each(|(cell, _)| Number::Int(1).write(output.dtype, cell));
            }
            Content::Discount => {
                let discount = |lookahead: &[u64]| {
                    (0..real_len(lookahead))
                        .fold(f64::from(lookahead[0] != NO_ROW), |all, _| all * gamma)
                };
                let mut all: Vec<f64> = memory::collect(lookaheads().map(discount))?;
                let ends = self.located[self.plan.lookahead_ends].ends.iter();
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

    /// Replaces each array of image files by its pixels.
    #[cold]
    fn decode_images(&self, arrays: &mut [Array]) -> Result<()> {
        let mut encoded = Vec::new();
        for (output, array) in self.plan.outputs.iter().zip(arrays) {
            if let Some(field) = output.field().filter(|_| output.is_encoded) {
                let outline = (output.dtype, self.samples(), &output.shape[..]);
                let pixels = Array::reusing(&self.plan.recycler, outline, (1, std::iter::empty()))?;
                let files = std::mem::replace(array, pixels);
                encoded.push((&self.rows.schema().stored()[field], files, array));
            }
        }
        image::decode_all(
            encoded.iter_mut().map(|(field, files, out)| (*field, &*files, &mut **out)),
        )
    }

    /// Writes the new goals over the desired ones, and returns which samples have got any.
    fn relabel(&self, relabelling: &Relabelling, arrays: &mut Vec<Array>) -> Result<Vec<bool>> {
        let (goal_steps, Some(goals)) = (&self.located[relabelling.goal_steps].steps, arrays.pop())
        else {
            return Ok(Vec::new());
        };
        let outputs = self.plan.outputs.iter().zip(arrays);
        for (output, array) in
            outputs.filter(|(o, _)| o.content == Content::Field(relabelling.desired))
        {
            let steps = &self.located[output.route].steps;
            // A next value that has no step is padding only if the step before it is.
            let before = match self.plan.routes[output.route].0 {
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
        let firsts = goal_steps.iter().step_by(self.plan.last_axis(relabelling.goal_steps));
        Ok(firsts.map(|&goal| goal != NO_ROW).collect())
    }

    #[inline]
    fn id_of(&self, step: u64) -> u64 {
        self.ids.id(self.episodes.step_ids.id_of(step).min(MAX_STEPS))
    }

    fn take_ids(&mut self, route: RouteId) -> Vec<u64> {
        let mut steps = std::mem::take(&mut self.located[route].steps);
        steps.iter_mut().for_each(|step| *step = self.id_of(*step));
        steps
    }

    fn into_batch(mut self, arrays: Vec<Array>) -> Result<Batch> {
        let (plan, mut batch) = (self.plan, Batch::new(self.plan.names.clone(), arrays));
        if let Some(relabelling) = &plan.relabelling {
            batch.relabelled = Some(self.relabel(relabelling, &mut batch.arrays)?);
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
            batch.step_ids = Some(self.take_ids(route));
        }
        batch.ids = self.take_ids(DRAWN);
        Ok(batch)
    }
}

fn write_numbers(array: &mut Array, numbers: impl Iterator<Item = Number>) {
    let dtype = array.dtype();
    let mut cells = array.bytes_mut().chunks_exact_mut(dtype.size().unwrap_or(1));
    // Zipping would step through nested iterators one item at a time, which is slower.
    numbers.for_each(|number| cells.next().into_iter().for_each(|cell| number.write(dtype, cell)));
}
