//! The keyword arguments of `Table.sampler`.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use replaydb::{FramePad, GoalFrom, Hindsight, SamplerOptions, SliceBy, Strategy, WindowPad};

use crate::arguments::{self, Object, choice, whole};
use crate::batch::{Keys, to_batch};
use crate::errors::{at, invalid};
use crate::schema::entries;

const STRATEGIES: &[(&str, Strategy)] = &[
    ("uniform", Strategy::Uniform),
    ("prioritized", Strategy::Prioritized),
    ("shuffled", Strategy::Shuffled),
    ("fifo", Strategy::Fifo),
    ("lifo", Strategy::Lifo),
    ("max_heap", Strategy::MaxHeap),
    ("min_heap", Strategy::MinHeap),
];
const SLICE_BY: &[(&str, SliceBy)] = &[("start", SliceBy::Start), ("episode", SliceBy::Episode)];
const FRAME_PADS: &[(&str, FramePad)] = &[("repeat", FramePad::Repeat), ("zero", FramePad::Zero)];
const WINDOW_PADS: &[(&str, WindowPad)] = &[("edge", WindowPad::Edge), ("zero", WindowPad::Zero)];
const GOALS_FROM: &[(&str, GoalFrom)] =
    &[("future", GoalFrom::Future), ("final", GoalFrom::Final), ("episode", GoalFrom::Episode)];
const DEFAULT_GAMMA: f64 = 0.99;

/// Arguments that are taken one by one. `None` counts as left out.
struct Keywords<'py>(Bound<'py, PyDict>);

impl<'py> Keywords<'py> {
    fn take(&self, name: &str) -> PyResult<Option<Object<'py>>> {
        let value = self.0.call_method1("pop", (name, self.0.py().None()))?;
        Ok(Some(value).filter(|value| !value.is_none()))
    }

    fn value<T: FromPyObjectOwned<'py>>(&self, name: &str) -> PyResult<Option<T>> {
        let extract =
            |value: Object<'py>| value.extract::<T>().map_err(|e| at(value.py(), name, e.into()));
        self.take(name)?.map(extract).transpose()
    }

    fn whole<T: TryFrom<i128>>(&self, name: &str) -> PyResult<Option<T>> {
        self.take(name)?.map(|value| whole(name, &value)).transpose()
    }

    fn choice<T: Copy>(&self, name: &str, choices: &[(&str, T)]) -> PyResult<Option<T>> {
        self.value::<String>(name)?.map(|given| choice(name, &given, choices)).transpose()
    }
}

/// For what the library takes only together with `needed`.
fn no_effect(option: &str, needed: &str) -> PyErr {
    invalid(format!(
        "{option} has no effect without {needed}; give the sampler that too, or leave {option} out"
    ))
}

fn set<B, T>(builder: B, value: Option<T>, setter: fn(B, T) -> B) -> B {
    value.into_iter().fold(builder, setter)
}

pub fn parse(name: Option<&str>, keywords: Option<&Bound<'_, PyDict>>) -> PyResult<SamplerOptions> {
    let mut options = name.map_or_else(SamplerOptions::new, SamplerOptions::named);
    let Some(keywords) = keywords else { return Ok(options) };
    let given = Keywords(keywords.copy()?);
    options = set(options, given.choice("strategy", STRATEGIES)?, SamplerOptions::strategy);
    options = set(options, given.whole("seed")?, SamplerOptions::seed);
    options = set(options, given.value("alpha")?, SamplerOptions::alpha);
    options = set(options, given.value("beta")?, SamplerOptions::beta);
    options = set(options, given.value("epsilon")?, SamplerOptions::epsilon);
    if let Some((first, every)) = given.value("_turns")? {
        options = options.turns(first, every);
    }
    options = set(options, given.whole("slice_length")?, SamplerOptions::slice_length);
    options = set(options, given.choice("slice_by", SLICE_BY)?, SamplerOptions::slice_by);
    options = set(options, given.value("pad")?, SamplerOptions::pad);
    options = set(options, given.whole("stride")?, SamplerOptions::stride);
    options = set(options, given.value("sum_rewards")?, SamplerOptions::sum_rewards);
    options = set(options, given.whole("frame_stack")?, SamplerOptions::frame_stack);
    options = set(options, given.choice("frame_pad", FRAME_PADS)?, SamplerOptions::frame_pad);
    options = set(
        options,
        arguments::names("fields", given.take("fields")?.as_ref())?,
        SamplerOptions::fields,
    );
    options = set(options, given.value("across_episodes")?, SamplerOptions::across_episodes);
    options = set(options, given.choice("window_pad", WINDOW_PADS)?, SamplerOptions::window_pad);
    let episodes = given.take("episodes")?.as_ref().map(arguments::episodes).transpose()?;
    options = set(options, episodes, SamplerOptions::episodes);
    if let Some(windows) = given.take("windows")? {
        // One more than the limit is enough for the library to refuse them.
        let mut room = SamplerOptions::MAX_OFFSETS + 1;
        for (name, offsets) in entries("windows", &windows)? {
            let read = || offsets.try_iter()?.take(room).map(|offset| offset?.extract()).collect();
            let list: PyResult<Vec<i64>> = read();
            let place = format_args!("the window {name:?} must be a list of whole offsets");
            let list = list.map_err(|cause| at(windows.py(), place, cause))?;
            room -= list.len();
            options = options.window(&name, list);
        }
    }
    options = set(options, hindsight(&given)?, SamplerOptions::hindsight);
    match (given.whole("n_step")?, given.value("gamma")?) {
        (Some(steps), gamma) => options = options.n_step(steps, gamma.unwrap_or(DEFAULT_GAMMA)),
        (None, Some(_)) => return Err(no_effect("gamma", "n_step")),
        (None, None) => {}
    }
    match given.0.keys().iter().next() {
        Some(unknown) => Err(PyTypeError::new_err(format!("sampler() has no option {unknown:?}"))),
        None => Ok(options),
    }
}

fn hindsight(given: &Keywords<'_>) -> PyResult<Option<Hindsight>> {
    let (share, compute) = (given.value("hindsight_share")?, given.take("compute_reward")?);
    let goals: Option<[String; 2]> = given.value("goal_fields")?;
    let Some(from) = given.choice("hindsight", GOALS_FROM)? else {
        let options = [
            ("compute_reward", compute.is_some()),
            ("hindsight_share", share.is_some()),
            ("goal_fields", goals.is_some()),
        ];
        let stray = options.into_iter().find(|option| option.1);
        return stray.map_or(Ok(None), |(option, _)| Err(no_effect(option, "hindsight")));
    };
    let [achieved, desired] =
        goals.unwrap_or([Hindsight::ACHIEVED_GOAL.into(), Hindsight::DESIRED_GOAL.into()]);
    let hindsight = set(Hindsight::new(from), share, Hindsight::share).goals(&achieved, &desired);
    let Some(compute) = compute else { return Ok(Some(hindsight)) };
    if !compute.is_callable() {
        return Err(invalid(format!("compute_reward must be a function, not {compute:?}")));
    }
    let (compute, reached) = (compute.unbind(), format!("next_{achieved}"));
    Ok(Some(hindsight.reward(move |rows| {
        let rewards = Python::attach(|py| {
            let (count, rows) = (rows.len(), to_batch(py, rows, &Keys::default())?);
            let arguments = (rows.get_item(&reached)?, rows.get_item(&desired)?, rows);
            arguments::floats(
                "the rewards from compute_reward",
                &compute.bind(py).call1(arguments)?,
                count,
            )
        });
        Ok(rewards?.values)
    })))
}
