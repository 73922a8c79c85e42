use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use replaydb::visible::escaped;
use replaydb::{Axes, Done, Import, ImportSummary, LastRow, NonFinite, SourceSummary, Table};
use replaydb_cli::ImportBar;

use crate::arguments::{Object, choice, field_name, names, whole};
use crate::errors::at;
use crate::schema::{dtype_from, record, to_fields};
use crate::signals::interruptible;

const LAST_ROWS: [(&str, LastRow); 2] = [("final", LastRow::Final), ("step", LastRow::Step)];
const AXES: [(&str, Axes); 5] = [
    ("step", Axes::Step),
    ("episode,time", Axes::EpisodeTime),
    ("env,time", Axes::EnvTime),
    ("time,episode", Axes::TimeEpisode),
    ("time,env", Axes::TimeEnv),
];
const DONES: [(&str, Done); 2] = [("terminated", Done::Terminated), ("truncated", Done::Truncated)];

/// Applies one keyword. `None` leaves an option as it is.
pub fn set(
    import: Import<'static>,
    (name, value): (Object<'_>, Object<'_>),
) -> PyResult<Import<'static>> {
    let (name, value): (&str, _) = (crate::arguments::encodable(&name)?, &value);
    let list = || names(name, Some(value)).map(Option::unwrap_or_default);
    let named = |cause| at(value.py(), name, cause);
    let (text, flag) =
        (|| value.extract::<&str>().map_err(named), || value.extract::<bool>().map_err(named));
    let pairs = || {
        value
            .py()
            .get_type::<PyDict>()
            .call1((value,))
            .and_then(|pairs| Ok(pairs.cast_into::<PyDict>()?))
            .map_err(named)
    };
    let set: &dyn Fn(Import<'static>) -> PyResult<Import<'static>> = match name {
        "format" => &|import| Ok(import.format(text()?)),
        "threads" => &|import| Ok(import.threads(whole(name, value)?)),
        "again" => &|import| Ok(import.again(flag()?)),
        "fields" => &|import| Ok(import.fields(list()?)),
        "exclude" => &|import| Ok(import.exclude(list()?)),
        "rename" => &|import| {
            pairs()?
                .iter()
                .try_fold(import, |import, (old, new)| {
                    Ok(import.rename(field_name(&old)?, field_name(&new)?))
                })
                .map_err(named)
        },
        "cast" => &|import| {
            pairs()?
                .iter()
                .try_fold(import, |import, (field, dtype)| {
                    Ok(import.cast(field_name(&field)?, dtype_from(&dtype)?))
                })
                .map_err(named)
        },
        "priority" => &|import| Ok(import.priority(text()?)),
        "max_episodes" => &|import| Ok(import.max_episodes(whole(name, value)?)),
        "episode_column" => &|import| Ok(import.episode_column(text()?)),
        "step_limit" => &|import| Ok(import.step_limit(whole(name, value)?)),
        "join" => &|import| Ok(import.join(flag()?)),
        "split" => &|import| Ok(import.splits(list()?.iter().flat_map(|names| names.split(',')))),
        "axes" => &|import| Ok(import.axes(choice(name, text()?, &AXES)?)),
        "columns" => &|import| Ok(import.columns(list()?.iter().flat_map(|all| all.split(',')))),
        "last_row" => &|import| Ok(import.last_row(choice(name, text()?, &LAST_ROWS)?)),
        "done" => &|import| Ok(import.done(choice(name, text()?, &DONES)?)),
        "realign" => &|import| Ok(import.realign(flag()?)),
        "from_table" => &|import| Ok(import.source_table(text()?)),
        "episodes" => &|import| Ok(import.episodes(crate::arguments::episodes(value)?)),
        "follow_links" => &|import| Ok(import.follow_links(flag()?)),
        "decode_images" => &|import| Ok(import.decode_images(flag()?)),
        "jpeg_quality" => &|import| Ok(import.jpeg_quality(whole(name, value)?)),
        "resize" if value.is_instance_of::<PyDict>() => &|import| {
            let sizes = crate::sampler_options::sizes(value)?.into_iter();
            Ok(sizes.fold(import, |import, (name, [h, w])| import.resize(Some(&name), h, w)))
        },
        "resize" => &|import| {
            let [height, width] = crate::sampler_options::size(value).map_err(named)?;
            Ok(import.resize(None, height, width))
        },
        _ => return Err(PyTypeError::new_err(format!("import_dataset() has no option {name:?}"))),
    };
    if value.is_none() { Ok(import) } else { set(import) }
}

pub fn run(
    py: Python<'_>,
    table: &Table,
    import: Import<'static>,
    is_dry: bool,
) -> PyResult<ImportSummary> {
    interruptible(py, |go_on| {
        let bar = ImportBar::default();
        let import = import.on_progress(|progress| {
            bar.show_for_urls(progress);
            go_on()
        });
        if is_dry { import.preview(Some(table)) } else { table.import_dataset(import) }
    })
}

/// Warns of what the command warns of.
pub fn report<'py>(py: Python<'py>, summary: &ImportSummary) -> PyResult<Object<'py>> {
    let source = |source: &SourceSummary| {
        let SourceSummary { path, format, is_skipped, steps, episodes, splits, cuts, .. } = source;
        let SourceSummary { casts, left_out, notes, warnings, .. } = source;
        let skipped =
            ["skipped, since it is already in the table; again=True imports it anyway".into()];
        for warning in if *is_skipped { &skipped[..] } else { warnings } {
            let warning = escaped(&format!("{}: {warning}", path.display()));
            py.import("warnings")?.call_method1("warn", (warning,))?;
        }
        // A `Path` would lose one of a URL's two slashes.
        let path = match source.is_url {
            true => path.as_os_str().into_bound_py_any(py)?,
            false => path.into_bound_py_any(py)?,
        };
        let mapping = source.mapping.iter().cloned().into_py_dict(py)?;
        record(py, "ImportedSource")?.call1((
            path, format, is_skipped, steps, episodes, splits, cuts, mapping, casts, left_out,
            notes, warnings,
        ))
    };
    let sources = summary.sources.iter().map(source).collect::<PyResult<Vec<_>>>()?;
    let non_finite = PyDict::new(py);
    for found @ NonFinite { field, nans, infinities, first_episode, .. } in &summary.non_finite {
        py.import("warnings")?.call_method1("warn", (format!("field {found}"),))?;
        non_finite
            .set_item(field, record(py, "NonFinite")?.call1((nans, infinities, first_episode))?)?;
    }
    let (steps, episodes, fields) =
        (summary.steps(), summary.episodes(), to_fields(py, &summary.schema)?);
    record(py, "ImportSummary")?.call1((
        steps,
        episodes,
        summary.evicted_steps,
        fields,
        sources,
        non_finite,
    ))
}
