//! Fills a batch's arrays: from the step columns, the final values and the episode index.

use smallvec::SmallVec;

use super::Batch;
use super::offsets::Located;
use super::selection::{Content, Output, Selection};
use super::window::{self, Span, Successors};
use crate::column::{Column, NO_ROW, Target};
use crate::data::cast::Number;
use crate::data::{Array, DType, Field, image, memory};
use crate::error::{Context, Result};
use crate::index::{End, Episodes};
use crate::limits::check_batch;
use crate::rows::{Layout, Packing, Rows};
use crate::table::{IdSpace, MAX_STEPS};

/// A batch with more bytes of strings is read twice: to measure them, and then to copy them.
const UNMEASURED_STRING_BYTES: usize = 32 << 20;
/// What a string takes in a language such as Python, besides its contents.
const STRING_OBJECT_BYTES: usize = 64;

/// The rows that a batch's arrays come from.
#[derive(Default)]
struct Sources {
    /// Every step of each slice or n-step window.
    runs: Vec<u64>,
    next: Successors,
    stacks: Vec<u64>,
    next_stacks: Successors,
    windows: Vec<Located>,
}

impl Sources {
    /// `drawn` are the steps of an array that is neither stacked nor has a window.
    fn current_for<'a>(&'a self, output: &Output, drawn: &'a [u64]) -> &'a [u64] {
        match output.window {
            Some(window) => &self.windows[window].steps,
            None if output.is_stacked => &self.stacks,
            None => drawn,
        }
    }

    fn next_for(&self, output: &Output) -> &Successors {
        match output.window {
            Some(window) => &self.windows[window].next,
            None if output.is_stacked => &self.next_stacks,
            None => &self.next,
        }
    }
}

impl Selection {
    /// Reads the samples that start at `starts`, which fit the selection's rule and size limit.
    pub fn read(
        &self,
        rows: &Rows,
        episodes: &Episodes,
        mut starts: Vec<u64>,
        ids: IdSpace,
    ) -> Result<Batch> {
        self.spares.limit_to(self.size(starts.len()).bytes as usize);
        let sources = self.locate(&starts, episodes)?;
        let arrays = self.fill_within_limits(&starts, &sources, rows, episodes)?;
        let mut batch = Batch { names: self.names.clone(), arrays, ..Batch::default() };
        let masks = self.windows.iter().zip(sources.windows);
        batch.masks = masks.map(|(window, located)| (window.name.clone(), located.mask)).collect();
        let id = |step: u64| ids.id(episodes.step_ids.id_of(step).min(MAX_STEPS));
        if let Span::Slice { pad, .. } = self.window.span {
            let is_real = sources.runs.iter().map(|&step| step != NO_ROW);
            batch.mask = pad.then(|| memory::collect(is_real)).transpose()?;
            batch.step_ids = Some(sources.runs.into_iter().map(id).collect());
        }
        starts.iter_mut().for_each(|start| *start = id(*start));
        batch.ids = starts;
        Ok(batch)
    }

    fn fill_within_limits(
        &self,
        starts: &[u64],
        sources: &Sources,
        rows: &Rows,
        episodes: &Episodes,
    ) -> Result<Vec<Array>> {
        let fill = |ration| self.fill(starts, sources, (rows, episodes), ration);
        let string_arrays = self.outputs.iter().filter(|o| o.dtype.size().is_none()).count();
        let Some(ration) = UNMEASURED_STRING_BYTES.checked_div(string_arrays) else {
            return fill(None);
        };
        let (samples, size) = (starts.len(), self.size(starts.len()));
        let place = || format!("a batch of {samples}");
        let mut arrays = fill(Some(ration))?;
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
        fill(None)
    }

    fn fill(
        &self,
        starts: &[u64],
        sources: &Sources,
        (rows, episodes): (&Rows, &Episodes),
        ration: Option<usize>,
    ) -> Result<Vec<Array>> {
        let is_slice = matches!(self.window.span, Span::Slice { .. });
        let current = if is_slice { &sources.runs } else { starts };
        let layout = &rows.layout;
        let source = |output: &Output| match output.content {
            Content::Current(field) | Content::First(Some(field)) => {
                Some((field, sources.current_for(output, current)))
            }
            Content::Return(field) | Content::Rewards(field) => Some((field, &sources.runs[..])),
            Content::Next(field) => Some((field, &sources.next_for(output).steps[..])),
            _ => None,
        };
        let mut arrays = Vec::with_capacity(self.outputs.len());
        for output in &self.outputs {
            let mut array = self.blank(output, starts.len(), source(output), layout)?;
            if let (Some(bytes), None) = (ration, output.dtype.size()) {
                array.ration(bytes);
            }
            arrays.push(array);
        }

        let mut not_overwritten = Vec::new();
        for overlay in &rows.overlays {
            for (output, array) in self.outputs.iter().zip(&mut arrays) {
                if let Some((field, steps)) = source(output).filter(|s| s.0 == overlay.number) {
                    memory::check(size_of_val(steps))?;
                    not_overwritten.push((field, overlay.gather(steps, array)?));
                }
            }
        }
        self.gather(&rows.steps, &layout.steps, layout, &mut arrays, |output| {
            let (field, steps) = source(output)?;
            let remaining = not_overwritten.iter().find(|remaining| remaining.0 == field);
            Some((field, remaining.map_or(steps, |remaining| &remaining.1)))
        })?;
        self.gather(&rows.finals, &layout.finals, layout, &mut arrays, |output| {
            let Content::Next(field) = output.content else { return None };
            Some((field, &sources.next_for(output).finals[..]))
                .filter(|source| !source.1.is_empty())
        })
        .at(|| "final values")?;
        for (output, array) in self.outputs.iter().zip(&mut arrays) {
            self.complete(output, array, sources, (rows, episodes), starts.len())?;
        }
        if self.outputs.iter().any(|output| output.encoded.is_some()) {
            rows.storage.workers.run(|| self.decode_images(&mut arrays, starts.len(), layout))?;
        }
        Ok(arrays)
    }

    /// Replaces each array of image files by its pixels.
    #[cold]
    fn decode_images(&self, arrays: &mut [Array], samples: usize, layout: &Layout) -> Result<()> {
        let mut files = Vec::new();
        for (output, array) in self.outputs.iter().zip(&mut *arrays) {
            if output.encoded.is_some() {
                let outline = (output.dtype, samples, &output.shape[..]);
                let pixels = Array::reusing(&self.spares, outline, (1, std::iter::empty()))?;
                files.push(std::mem::replace(array, pixels));
            }
        }
        let encoded = (self.outputs.iter().zip(arrays))
            .filter_map(|(output, array)| Some((&layout.schema.stored()[output.encoded?], array)));
        image::decode_all(encoded.zip(&files).map(|((field, out), files)| (field, files, out)))
    }

    /// An array that is zero wherever `source`, a field and its rows, will not fill it.
    #[inline]
    fn blank(
        &self,
        output: &Output,
        samples: usize,
        source: Option<(usize, &[u64])>,
        layout: &Layout,
    ) -> Result<Array> {
        match (output.content, source) {
            (_, Some((_, rows))) if output.encoded.is_some() => {
                Array::try_zeroed_rows(DType::Bytes, rows.len(), &[])
            }
            // A return starts out as its window's rewards, and is summed afterwards.
            (Content::Return(_), Some((field, rows))) => {
                let Field { dtype, shape, .. } = &layout.schema.stored()[field];
                Array::try_zeroed_rows(*dtype, rows.len(), shape)
            }
            (_, Some((_, rows))) => {
                let searched = if rows.contains(&NO_ROW) { rows } else { &[] };
                let blanks = (0..searched.len()).filter(|&cell| rows[cell] == NO_ROW);
                let outline = (output.dtype, samples, &output.shape[..]);
                Array::reusing(&self.spares, outline, (rows.len(), blanks))
            }
            (_, None) => Array::try_zeroed_rows(output.dtype, samples, &output.shape),
        }
    }

    fn locate(&self, starts: &[u64], episodes: &Episodes) -> Result<Sources> {
        let runs = match self.window.span {
            Span::Slice { len, .. } | Span::NStep { steps: len, .. } => {
                window::runs_from(starts, len, (&self.rule, self.episodes.as_deref()), episodes)?
            }
            Span::Stored | Span::Transition => Vec::new(),
        };
        let ends_of_windows: Vec<u64>;
        // The steps whose values are returned, and those whose flags and next values are.
        let (current, last) = match self.window.span {
            Span::Slice { .. } => (&runs[..], &runs[..]),
            Span::NStep { steps, .. } => {
                let windows = runs.chunks_exact(steps as usize);
                ends_of_windows = memory::collect(windows.map(|run| run[real_len(run) - 1]))?;
                (starts, &ends_of_windows[..])
            }
            Span::Stored | Span::Transition => (starts, starts),
        };
        let mut sources = Sources { next: Successors::of(last, episodes)?, ..Sources::default() };
        if let Some(depth) = self.window.stack {
            let pads_with_zeros = self.window.pads_stack_with_zeros;
            let stacks = |steps| window::stacks(steps, depth, pads_with_zeros, episodes);
            sources.stacks = stacks(current)?;
            let other_stacks = (!std::ptr::eq(current, last)).then(|| stacks(last)).transpose()?;
            let last_stacks = other_stacks.as_ref().unwrap_or(&sources.stacks);
            sources.next_stacks = sources.next.stacked(last_stacks, depth as usize)?;
        }
        for window in &self.windows {
            sources.windows.push(window.locate(starts, episodes)?);
        }
        sources.runs = runs;
        Ok(sources)
    }

    /// Fills each array for which `source` names a field and rows, a column at a time.
    fn gather<'a>(
        &self,
        columns: &[Column],
        packing: &Packing,
        layout: &Layout,
        arrays: &'a mut [Array],
        source: impl Fn(&Output) -> Option<(usize, &'a [u64])>,
    ) -> Result<()> {
        let fields = layout.schema.stored();
        let mut targets: SmallVec<[Target; 8]> = SmallVec::new();
        for (output, out) in self.outputs.iter().zip(arrays) {
            let Some((field, rows)) = source(output) else { continue };
            if let Some(cell) = packing.cells[field] {
                let width = fields[field].stored_width().unwrap_or(0);
                targets.push(Target { column: cell.column, rows, offset: cell.offset, width, out });
            }
        }
        targets.sort_by_key(|target| (target.column, target.rows.as_ptr()));
        for targets in targets.chunk_by_mut(|a, b| a.column == b.column) {
            let column = targets[0].column;
            columns[column].gather(targets).at(|| {
                let names = packing.columns[column].fields.iter().map(|&i| &fields[i].name);
                format!("fields {:?}", names.collect::<Vec<_>>())
            })?;
        }
        Ok(())
    }

    /// Adds what does not come from a column.
    fn complete(
        &self,
        output: &Output,
        array: &mut Array,
        from: &Sources,
        (rows, episodes): (&Rows, &Episodes),
        n: usize,
    ) -> Result<()> {
        let mut flag = |is_set: &dyn Fn(End) -> bool| {
            let flags = array.bytes_mut();
            from.next_for(output)
                .ends
                .iter()
                .for_each(|&(position, end)| flags[position] = is_set(end).into());
        };
        match (output.content, self.window.span) {
            (Content::Terminated, _) => flag(&|end| end.terminated),
            (Content::Truncated, Span::Stored) => flag(&|end| end.truncated),
            (Content::Truncated, _) => flag(&|end| end.truncated || !end.terminated),
            (Content::Next(field), _) => {
                for &(position, stream) in &from.next_for(output).pending {
                    if let Some(values) = rows.pending.get(stream) {
                        array.set_row(position, &values[field]);
                    }
                }
            }
            (Content::Return(_), Span::NStep { steps, gamma, .. }) => {
                *array = discounted_sums(array, &from.runs, steps as usize, gamma, output, n)?;
            }
            (Content::First(_), _) => {
                let cells = array.bytes_mut().chunks_exact_mut(output.dtype.size().unwrap_or(1));
                let firsts = cells.zip(&from.runs).filter(|(_, step)| episodes.is_first(**step));
                firsts.for_each(|(cell, _)| Number::Int(1).write(output.dtype, cell));
            }
            (Content::RewardMask, _) => {
                let flags = array.bytes_mut().iter_mut().zip(&from.runs);
                flags.for_each(|(flag, &step)| *flag = (step != NO_ROW).into());
            }
            (Content::Discount, Span::NStep { steps, gamma, .. }) => {
                let discount =
                    |window| (0..real_len(window)).fold(1.0, |product, _| product * gamma);
                let mut all: Vec<f64> =
                    memory::collect(from.runs.chunks_exact(steps as usize).map(discount))?;
                from.next
                    .ends
                    .iter()
                    .filter(|end| end.1.terminated)
                    .for_each(|end| all[end.0] = 0.0);
                write_numbers(array, all.into_iter());
            }
            _ => {}
        }
        Ok(())
    }
}

fn real_len(window: &[u64]) -> usize {
    window.partition_point(|&step| step != NO_ROW)
}

fn discounted_sums(
    rewards: &Array,
    runs: &[u64],
    steps: usize,
    gamma: f64,
    output: &Output,
    samples: usize,
) -> Result<Array> {
    let (dtype, elements) = (rewards.dtype(), output.shape.iter().product::<usize>());
    let size = dtype.size().unwrap_or(0);
    let reward = |index: usize| Number::read(dtype, &rewards.as_bytes()[index * size..][..size]);
    let sum = |index: usize| {
        let (first, element) = (index / elements * steps, index % elements);
        let window = first..first + real_len(&runs[first..first + steps]);
        let rewards = window.rev().map(|row| reward(row * elements + element).to_f64());
        rewards.reduce(|later, reward| reward + gamma * later).unwrap_or(0.0)
    };
    let mut sums = Array::try_zeroed_rows(output.dtype, samples, &output.shape)?;
    write_numbers(&mut sums, (0..samples * elements).map(sum));
    Ok(sums)
}

fn write_numbers(array: &mut Array, numbers: impl Iterator<Item = f64>) {
    let dtype = array.dtype();
    let cells = array.bytes_mut().chunks_exact_mut(dtype.size().unwrap_or(1));
    cells.zip(numbers).for_each(|(cell, number)| Number::Float(number).write(dtype, cell));
}
