//! Giving each array its route, and finding how far the routes reach.

use super::contents::Wanted;
use super::route::{Axis, DRAWN, Route, RouteId};
use super::{Content, Plan, PlannedArray, Relabelling, contents};
use crate::index::Rule;
use crate::model::image::Rendering;
use crate::model::schema::{REWARD, covering, is_within};
use crate::model::{Context, DType, Field, Result, Schema, Shape, bail, shape};
use crate::sampling::get::GetOptions;
use crate::sampling::goals::Goal;
use crate::sampling::hindsight::Hindsight;
use crate::sampling::options::{FramePad, SamplerOptions, WindowPad};
use crate::storage::Rows;

impl Plan {
    /// For steps as they were written. With `has_next` they come with next values.
    pub(crate) fn stored<S: AsRef<str>>(
        rows: &Rows,
        only: Option<&[S]>,
        has_next: bool,
    ) -> Result<Self> {
        let wanted = contents::choose(contents::of_steps(rows.schema(), has_next, true), only)?;
        Self::of(rows, &wanted, &SamplerOptions::new())
    }

    /// `options` have been checked.
    pub(crate) fn for_sampler(rows: &Rows, options: &SamplerOptions) -> Result<Self> {
        let plan = Self::of(rows, &contents::of_samples(rows, options)?, options)?;
        Ok(Self { keeps_frames: true, ..plan })
    }

    /// For chosen steps, whose windows must fit its rule.
    pub(crate) fn for_get(rows: &Rows, options: &GetOptions) -> Result<Self> {
        let GetOptions(options) = &GetOptions::of(options.0.clone());
        options.check()?;
        let all = contents::of_steps(rows.schema(), rows.next_was_given, true);
        let plan = Self::of(rows, &contents::within_options(all, options)?, options)?;
        Ok(Self { keeps_frames: true, rule: Rule { needs_next: false, ..plan.rule }, ..plan })
    }

    fn of<'a>(rows: &Rows, wanted: &'a [Wanted], options: &SamplerOptions) -> Result<Self> {
        let schema = rows.schema();
        // Each array, with the number of the window that has the longest name to cover it.
        let with_window = |array: &'a Wanted| {
            let covering = options.windows.iter().zip(0..);
            let covering = covering.filter(|(w, _)| is_within(&array.field.name, &w.0));
            (array, covering.max_by_key(|(w, _)| w.0.len()).map(|(_, number)| number))
        };
        let arrays: Vec<(&Wanted, Option<usize>)> = wanted.iter().map(with_window).collect();
        // Slices and windows need only the next values that they read, and a transition all.
        let is_transition = !options.is_sequence() && options.windows.is_empty();
        let needs_next = match is_transition || options.bootstraps() {
            true => !schema.next_fields.is_empty(),
            false => arrays.iter().any(|(array, window)| array.is_next_value() && window.is_none()),
        };
        let mut builder = Builder::new(schema, options, needs_next);
        for (number, window @ (name, _)) in options.windows.iter().enumerate() {
            let covered =
                Vec::from_iter(arrays.iter().filter(|a| a.1 == Some(number)).map(|a| a.0));
            if covered.is_empty() {
                let known = Vec::from_iter(wanted.iter().map(|array| &array.field.name));
                bail!(InvalidInput, "the window {name:?} is of no field of the batch, {known:?}");
            }
            builder.window(window, &covered);
        }
        for (array, window) in arrays {
            let windowed = window.map(|number| builder.plan.masks[number].1);
            let place = windowed.unwrap_or_else(|| builder.anchor(array));
            builder.add(array, place);
        }
        let mut names = Vec::from_iter(wanted.iter().map(|array| array.field.name.clone()));
        for (number, (name, goal)) in options.goals.iter().enumerate() {
            builder.goal((name, number), goal, &mut names).at(|| format!("the goal {name:?}"))?;
        }
        builder.plan.names = names.into();
        if let Some(hindsight) = &options.hindsight {
            builder.relabel(hindsight)?;
        }
        builder.check_renderings()?;
        Ok(Self { fields_key: rows.layout.key, ..builder.finish() })
    }
}

/// A field that `resize` names itself needs only the shape of an image, unlike one in a group.
fn rendering_of(field: &Field, options: &SamplerOptions) -> Rendering {
    let is_named = options.resize.contains_key(&field.name);
    let is_image = field.can_be_resized() && (is_named || field.is_encoded || field.is_image());
    Rendering {
        size: covering(&options.resize, &field.name).filter(|_| is_image),
        channels_first: options.channels_first && is_image && field.shape.len() == 3,
    }
}

struct Builder<'a> {
    schema: &'a Schema,
    options: &'a SamplerOptions,
    plan: Plan,
    /// The route to the steps of the samples: the drawn ones, or their slices.
    steps: RouteId,
}

impl<'a> Builder<'a> {
    fn new(schema: &'a Schema, options: &'a SamplerOptions, needs_next: bool) -> Self {
        let [span, stride, depth] = [options.slice_length, options.stride, options.frame_stack]
            .map(|n| n.unwrap_or(1) as u32);
        let mut rule = Rule { behind: depth - 1, span, stride, needs_next, ..Rule::ANY_STEP };
        (rule.allows_short, rule.is_across_episodes) = (options.pad, options.across_episodes);
        rule.is_whole = options.whole_episodes;
        if options.ended_only {
            (rule.ahead, rule.ahead_without_next) = (u32::MAX, u32::MAX);
        }
        let routes = vec![(Route::Drawn, Shape::new())];
        let plan = Plan { routes, rule, gamma: options.discount(), ..Plan::default() };
        let mut builder = Self { schema, options, plan, steps: DRAWN };
        if let Some(len) = options.slice_length {
            let crosses_episodes = options.across_episodes;
            let axis = Axis { needs_next, crosses_episodes, ..Axis::consecutive(0, len) };
            builder.steps = builder.route(Route::Along(DRAWN, axis));
            builder.plan.slice = Some((builder.steps, options.pad));
        }
        builder
    }

    /// Arrays that take the same way share it, so that their rows are found and fetched together.
    fn route(&mut self, route: Route) -> RouteId {
        let routes = &mut self.plan.routes;
        if let Some(known) = routes.iter().position(|known| known.0 == route) {
            return known;
        }
        let axes = match route {
            Route::Drawn => Shape::new(),
            Route::Along(from, ref axis) => {
                routes[from].1.iter().copied().chain([axis.len()]).collect()
            }
            Route::Horizon(lookaheads) => {
                routes[lookaheads].1[..routes[lookaheads].1.len() - 1].into()
            }
            Route::Relabel(from)
            | Route::Goal(from, ..)
            | Route::Next(from)
            | Route::NextStack { stacks: from, .. } => routes[from].1.clone(),
        };
        routes.push((route, axes));
        routes.len() - 1
    }

    fn lookaheads(&mut self, from: RouteId) -> RouteId {
        let Some(len) = self.options.n_step else { return from };
        let axis = Axis { needs_next: self.plan.rule.needs_next, ..Axis::consecutive(0, len) };
        self.route(Route::Along(from, axis))
    }

    fn anchor(&mut self, array: &Wanted) -> RouteId {
        if !array.is_next || self.options.n_step.is_none() {
            return self.steps;
        }
        let lookaheads = self.lookaheads(self.steps);
        self.route(Route::Horizon(lookaheads))
    }

    /// Adds the window's route and mask, and has the rule ask for every step of the episode on it.
    fn window(&mut self, (name, offsets): &(String, Vec<i64>), covered: &[&Wanted]) {
        let SamplerOptions { n_step, frame_stack, window_pad, .. } = *self.options;
        let (anchor, rule) = (self.anchor(covered[0]), &mut self.plan.rule);
        // Only a transition has a return, or a reward for a new goal.
        let relabels = self.options.hindsight.is_some();
        let is_derived =
            |array: &Wanted| array.is_of_lookahead || (relabels && array.field.name == REWARD);
        let needs_next = covered
            .iter()
            .any(|array| array.is_next_value() || (is_derived(array) && rule.needs_next));
        let earlier =
            frame_stack.filter(|_| covered.iter().any(|array| array.is_stacked)).unwrap_or(1) - 1;
        let steps = |offset: i64, more: usize| {
            offset.saturating_add(more as i64).clamp(0, u32::MAX.into()) as u32
        };
        for &offset in offsets {
            // A horizon stops by itself at the newest step, but what lies after it does not.
            let lead = n_step.filter(|_| anchor != self.steps && offset > 0).unwrap_or(1) - 1;
            rule.behind = rule.behind.max(steps(offset.saturating_neg(), earlier));
            rule.ahead = rule.ahead.max(steps(offset, lead));
            rule.ahead_without_next =
                rule.ahead_without_next.max(steps(offset, lead + usize::from(needs_next)));
        }
        let pads_with_edge = window_pad != Some(WindowPad::Zero);
        let axis =
            Axis { pads_with_edge, needs_next, has_mask: true, ..Axis::from_offsets(offsets) };
        let route = self.route(Route::Along(anchor, axis));
        self.plan.masks.push((name.clone(), route));
    }

    /// Adds an array whose anchor, and window if it has one, lead to `place`.
    fn add(&mut self, array: &Wanted, mut place: RouteId) {
        if array.is_of_lookahead {
            place = self.lookaheads(place);
        }
        if array.content == Content::Discount {
            let horizons = self.route(Route::Horizon(place));
            self.plan.lookahead_ends = self.route(Route::Next(horizons));
        }
        let stacks = self.options.frame_stack.filter(|_| array.is_stacked).map(|depth| {
            let pads_with_edge = self.options.frame_pad != Some(FramePad::Zero);
            let axis = Axis { pads_with_edge, ..Axis::consecutive(1 - depth as i64, depth) };
            self.route(Route::Along(place, axis))
        });
        let route = match (array.is_next.then(|| self.route(Route::Next(place))), stacks) {
            (Some(next), Some(stacks)) => self.route(Route::NextStack { stacks, next }),
            (next, stacks) => next.or(stacks).unwrap_or(place),
        };
        let Wanted { field: Field { dtype, ref shape, .. }, content, .. } = *array;
        let stored = if let Content::Field(number) = content { Some(number) } else { None };
        let frames = stored.map(|number| &self.schema.stored()[number]).and_then(|field| {
            let rendering = rendering_of(field, self.options);
            (field.is_encoded || rendering != Rendering::AS_STORED)
                .then(|| (field.clone(), rendering))
        });
        let shape = &frames.as_ref().map_or(shape[..].into(), |(field, as_)| as_.shape(field));
        let (axes, is_reduced) =
            (&self.plan.routes[route].1, matches!(content, Content::Return(_) | Content::Discount));
        let shape =
            axes[..axes.len() - usize::from(is_reduced)].iter().chain(shape).copied().collect();
        self.plan.outputs.push(PlannedArray { content, route, frames, dtype, shape });
    }

    /// Adds the goal's arrays and mask, and their names to the batch's `names`.
    fn goal(
        &mut self,
        (name, number): (&str, usize),
        goal: &Goal,
        names: &mut Vec<String>,
    ) -> Result<()> {
        let is_taken = |other: &&String| is_within(other, name) || is_within(name, other);
        if let Some(other) = names.iter().find(is_taken) {
            bail!(InvalidInput, "the batch has {other:?} already; choose another name");
        }
        let (schema, field) = (self.schema, goal.field_name());
        let route = self.route(Route::Goal(self.steps, goal.clone(), number));
        for number in schema.numbers_within(field)? {
            let stored = &schema.stored()[number];
            names.push(format!("{name}{}", &stored.name[field.len()..]));
            self.add(&Wanted::stored(number, stored, false), route);
        }
        self.plan.masks.push((name.into(), route));
        Ok(())
    }

    /// Refuses an option for images that applies to none.
    fn check_renderings(&self) -> Result<()> {
        let images = || self.plan.outputs.iter().filter_map(|output| output.frames.as_ref());
        let is_used = |name: &&String| {
            images().any(|(field, as_)| is_within(&field.name, name) && as_.size.is_some())
        };
        let problem = match self.options.resize.keys().find(|name| !is_used(name)) {
            Some(name) => format!("resize names {name:?}, which is no image of the batch"),
            None if self.options.channels_first && !images().any(|all| all.1.channels_first) => {
                "channels_first has no effect, since the batch has no image with channels".into()
            }
            None => return Ok(()),
        };
        bail!(
            InvalidInput,
            "{problem}; an image has a height, a width and up to 4 channels, and the table has {}",
            self.schema
        )
    }

    /// Adds what the reward function needs, and last the new goals.
    fn relabel(&mut self, hindsight: &Hindsight) -> Result<()> {
        let (schema, names) = (self.schema, self.plan.names.clone());
        let [achieved, desired] = hindsight.goal_fields(schema, &names)?;
        let [reached, wanted] = [achieved, desired].map(|number| &schema.stored()[number]);
        if rendering_of(reached, self.options) != rendering_of(wanted, self.options) {
            let (reached, wanted) = (&reached.name, &wanted.name);
            bail!(InvalidInput, "the goals {reached:?} and {wanted:?} must be resized alike");
        }
        let SamplerOptions { n_step, frame_stack, windows, .. } = self.options;
        let are_transitions = n_step.or(*frame_stack).is_none() && windows.is_empty();
        let mut reward_inputs = Vec::new();
        if let Some(reward) =
            names.iter().position(|name| name == REWARD).filter(|_| !are_transitions)
        {
            let (place, mut inputs) =
                (self.plan.outputs[reward].route, contents::of_steps(schema, true, false));
            inputs.retain(|input| names.contains(&input.field.name));
            for input in inputs.into_iter().chain([Wanted::computed("", Content::Id, DType::U64)]) {
                reward_inputs.push(format!("0/{}", input.field.name));
                self.add(&Wanted { is_stacked: false, ..input }, place);
            }
        }
        let goal_steps = self.route(Route::Relabel(self.steps));
        let goal = Wanted::stored(achieved, &schema.stored()[achieved], true);
        self.add(&Wanted { is_stacked: false, ..goal }, goal_steps);
        self.plan.relabelling =
            Some(Relabelling { hindsight: hindsight.clone(), goal_steps, desired, reward_inputs });
        Ok(())
    }

    fn finish(self) -> Plan {
        let bytes = |output: &PlannedArray| {
            let each = output.dtype.size().filter(|_| !output.has_items());
            shape::cells(&output.shape).saturating_mul(each.unwrap_or(size_of::<Vec<u8>>())) as u64
        };
        let steps = self.plan.routes.iter().map(|route| shape::cells(&route.1) as u64);
        let bytes_per_sample = self.plan.outputs.iter().map(bytes).fold(0, u64::saturating_add);
        Plan { steps_per_sample: steps.max().unwrap_or(1), bytes_per_sample, ..self.plan }
    }
}
