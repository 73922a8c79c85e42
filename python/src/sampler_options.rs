//! The keyword arguments of `Table.sampler`. A number, a flag or a choice needs no line here.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use replaydb::{Goal, Hindsight, SamplerOptions};

use crate::arguments::{self, Object, set, whole};
use crate::batch::{Keys, to_batch};
use crate::errors::{at, invalid};
use crate::keywords::{self, extract, take};
use crate::schema::entries;

pub fn parse(name: Option<&str>, keywords: &Bound<'_, PyDict>) -> PyResult<SamplerOptions> {
    let given = keywords.copy()?.into_any();
    let fields = arguments::names("fields", take(&given, "fields")?.as_ref())?;
    let episodes = take(&given, "episodes")?.as_ref().map(arguments::episodes).transpose()?;
    let (windows, hindsight) = (take(&given, "windows")?, hindsight(&given)?);
    let resize = take(&given, "resize")?.as_ref().map(sizes).transpose()?;
    let goals = take(&given, "goals")?.map(|all| entries("goals", &all)).transpose()?;
    let mut options: SamplerOptions = keywords::read("options", given.clone())?;
    for (name, given) in goals.into_iter().flatten() {
        let place = format_args!("the goal {name:?} must be a replaydb.Goal of numbers");
        options = options.goal(&name, goal(&given).map_err(|cause| at(given.py(), place, cause))?);
    }
    for (name, [height, width]) in resize.into_iter().flatten() {
        options = options.resize(name, height, width);
    }
    options.name = name.map(Into::into);
    options = set(options, fields, SamplerOptions::fields);
    options = set(options, episodes, SamplerOptions::episodes);
    options = set(options, hindsight, SamplerOptions::hindsight);
    options = set(options, value(&given, "_turns")?, |o, (first, every)| o.turns(first, every));
    if let Some(windows) = windows {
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
    match given.try_iter()?.next().transpose()? {
        Some(unknown) => Err(PyTypeError::new_err(format!("sampler() has no option {unknown:?}"))),
        None => Ok(options),
    }
}

/// A height and a width for each name.
pub fn sizes(given: &Object<'_>) -> PyResult<Vec<(String, [usize; 2])>> {
    let named = |(name, value): (String, Object<'_>)| {
        let size = size(&value)
            .map_err(|cause| at(given.py(), format_args!("resize of {name:?}"), cause))?;
        Ok((name, size))
    };
    entries("resize", given)?.into_iter().map(named).collect()
}

pub fn size(given: &Object<'_>) -> PyResult<[usize; 2]> {
    let Ok([height, width]) = given.extract::<[Object<'_>; 2]>() else {
        return Err(invalid(format!("it must be (height, width), not {given:?}")));
    };
    Ok([whole("the height", &height)?, whole("the width", &width)?])
}

fn goal(given: &Object<'_>) -> PyResult<Goal> {
    if !given.is_instance(&given.py().import("replaydb._goals")?.getattr("Goal")?)? {
        return Err(invalid(format!("it is {given:?}")));
    }
    let settings = given.getattr("__dict__")?.call_method0("copy")?;
    let field: Option<String> = value(&settings, "field")?;
    Ok(set(keywords::read("goal", settings)?, field, Goal::field))
}

fn value<'py, T: FromPyObjectOwned<'py>>(given: &Object<'py>, name: &str) -> PyResult<Option<T>> {
    take(given, name)?.map(|value| extract(name, &value)).transpose()
}

fn hindsight(given: &Object<'_>) -> PyResult<Option<Hindsight>> {
    let (share, compute) = (value(given, "hindsight_share")?, take(given, "compute_reward")?);
    let goals: Option<[String; 2]> = value(given, "goal_fields")?;
    let Some(from) = take(given, "hindsight")? else {
        let options = [
            ("compute_reward", compute.is_some()),
            ("hindsight_share", share.is_some()),
            ("goal_fields", goals.is_some()),
        ];
        let Some((option, _)) = options.into_iter().find(|option| option.1) else {
            return Ok(None);
        };
        return Err(invalid(format!(
            "{option} has no effect without hindsight; give the sampler that too, or leave {option} out"
        )));
    };
    let from = keywords::read("hindsight", from)?;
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
            let rewards = compute.bind(py).call1(arguments)?;
            arguments::floats("the rewards from compute_reward", &rewards, count)
        });
        Ok(rewards?.values)
    })))
}
