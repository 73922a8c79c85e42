use std::any::Any;
use std::ops::Range;
use std::path::PathBuf;

use numpy::{IntoPyArray, PyArray1};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use replaydb::remote::calls::{self, AnyTable};
use replaydb::{
    EndReason, EpisodeInfo, Export, ExportSummary, GetOptions, Import, Selection, Statistics,
    StatisticsOptions, Step, Steps, Value, limits,
};

use crate::arguments::{self, Object, Stream, encodable, set, timeout_of, whole};
use crate::arrow::{self, Scan, to_stream};
use crate::batch::{Keys, shaped, to_batch};
use crate::database::Database;
use crate::embedded::embedded;
use crate::errors::{call, invalid};
use crate::input::{Fields, Leading};
use crate::keywords::{extract, variant};
use crate::sampler::Sampler;
use crate::schema::{attributes_from, record, to_attributes, to_fields};
use crate::signals::interruptible;
use crate::{import, sampler_options, table_options};

type Ids<'py> = Bound<'py, PyArray1<u64>>;

/// Steps that share a schema, a capacity and a set of priorities, from `Database.table`.
///
/// Any thread may write, sample or update at any time. A write is visible to samplers at once, and
/// durable at the next commit. `len(table)` is the number of live steps.
#[pyclass(frozen, module = "replaydb")]
pub struct Table {
    inner: AnyTable,
    /// The database that it belongs to.
    #[pyo3(get)]
    pub database: Py<Database>,
    splits: bool,
}

impl Table {
    pub fn new(inner: AnyTable, database: Py<Database>) -> Self {
        Self { inner, database, splits: false }
    }

    fn embedded(&self, what: &str) -> PyResult<&replaydb::Table> {
        embedded(&*self.inner, what)
    }

    pub fn stream<'py>(
        &self,
        py: Python<'py>,
        selection: &Selection,
    ) -> PyResult<arrow::Stream<'py>> {
        to_stream(py, call(py, || replaydb::scan_to_arrow(self.inner.scan(selection)?))?)
    }
}

#[pymethods]
impl Table {
    /// The table's name.
    #[getter]
    fn name(&self) -> &str {
        self.inner.name()
    }

    /// The most steps that it keeps, or `None`.
    #[getter]
    fn capacity(&self, py: Python<'_>) -> Option<u64> {
        py.detach(|| self.inner.capacity())
    }

    /// For an attached table, the file that has its steps; else `None`.
    #[getter]
    fn source(&self, py: Python<'_>) -> PyResult<Option<PathBuf>> {
        self.embedded("source").map_or(Ok(None), |table| call(py, || table.source()))
    }

    /// Each field's dtype and shape, or `None` before the first write.
    #[getter]
    fn schema<'py>(&self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyDict>>> {
        call(py, || self.inner.schema())?.map(|schema| to_fields(py, &schema)).transpose()
    }

    /// The table's own attributes, such as the `fps` of the dataset that it was imported from.
    #[getter]
    fn attributes<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        to_attributes(py, call(py, || self.inner.attributes())?)
    }

    /// The number of episodes that have a live step.
    #[getter]
    fn num_episodes(&self, py: Python<'_>) -> PyResult<u64> {
        call(py, || self.inner.num_episodes())
    }

    fn __len__(&self, py: Python<'_>) -> PyResult<usize> {
        Ok(call(py, || self.inner.len())? as usize)
    }

    /// Writes one step and returns its id. The first write sets the schema.
    ///
    /// Values are scalars, lists, arrays, tensors, text, bytes, or mappings of these, whose names
    /// are joined with "/". Give each environment its own `stream`. If it fails, nothing changes.
    /// It waits for the table's rate limiter, for up to `timeout` seconds if that is given.
    #[pyo3(signature = (step, *, priority = None, stream = Stream(0), timeout = None),
        text_signature = "($self, step, *, priority=None, stream=0, timeout=None)")]
    fn add(
        &self,
        step: &Object<'_>,
        priority: Option<f32>,
        stream: Stream,
        timeout: Option<f64>,
    ) -> PyResult<Option<u64>> {
        let fields = Fields::new(step, &self.inner, Leading::Shape(&[]))?;
        let mut all = Step::new();
        all.values.extend(fields.values());
        let all = set(all, priority, Step::priority).stream(stream.0).timeout(timeout_of(timeout)?);
        call(step.py(), || self.inner.add(&all))
    }

    /// Writes consecutive steps, all or none, and returns their ids. The leading axis is time.
    #[pyo3(signature = (steps, *, priorities = None, stream = Stream(0), timeout = None),
        text_signature = "($self, steps, *, priorities=None, stream=0, timeout=None)")]
    fn extend<'py>(
        &self,
        steps: &Object<'py>,
        priorities: Option<&Object<'_>>,
        stream: Stream,
        timeout: Option<f64>,
    ) -> PyResult<Option<Ids<'py>>> {
        let fields = Fields::new(steps, &self.inner, Leading::Rows)?;
        let store = |steps: &Steps<'_>| self.inner.extend(steps);
        write(steps.py(), &fields, priorities, (stream, self.splits, timeout), store)
    }

    /// Writes one step of a vector environment, and returns the ids of the rows that were stored.
    /// Row i goes to stream `first_stream + i`. Rows whose `where` is false are not stored, but
    /// still count as steps: one can be an end, or the filler after it.
    ///
    /// `autoreset` is one of Gymnasium's modes. "next_step" drops the filler row after each end;
    /// after resetting an environment by hand, call `end_episode` so that none is expected. With
    /// "same_step" or "disabled" every row is a real step, and an ending row must carry the true
    /// final observation.
    #[pyo3(signature = (
        steps, *, autoreset, priorities = None, r#where = None, first_stream = Stream(0),
        timeout = None
    ), text_signature = "($self, steps, *, autoreset, priorities=None, where=None, first_stream=0, \
        timeout=None)")]
    fn add_vector<'py>(
        &self,
        steps: &Object<'py>,
        autoreset: &Object<'_>,
        priorities: Option<&Object<'_>>,
        r#where: Option<&Object<'_>>,
        first_stream: Stream,
        timeout: Option<f64>,
    ) -> PyResult<Option<Ids<'py>>> {
        // Gymnasium's own enum has the same names, in capitals.
        let mode = match autoreset.extract::<String>() {
            Ok(mode) => mode,
            Err(_) => {
                let name = autoreset.getattr_opt("name")?;
                name.as_ref().unwrap_or(autoreset).to_string().to_lowercase()
            }
        };
        let mode = variant(steps.py(), "autoreset", &mode)?;
        let fields = Fields::new(steps, &self.inner, Leading::Rows)?;
        let mask = r#where.map(|mask| arguments::mask(mask, fields.rows())).transpose()?;
        let store = |steps: &Steps<'_>| self.inner.add_vector(steps, mode, mask.as_deref());
        write(steps.py(), &fields, priorities, (first_stream, self.splits, timeout), store)
    }

    /// Cuts the stream's open episode, if it has one.
    ///
    /// `attributes` are added to that episode or, if a flag has already ended it, to the stream's
    /// last one. Without them, the call also says that the environment has been reset.
    #[pyo3(signature = (stream = Stream(0), *, attributes = None),
        text_signature = "($self, stream=0, *, attributes=None)")]
    fn end_episode(
        &self,
        py: Python<'_>,
        stream: Stream,
        attributes: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let attributes = attributes.map(attributes_from).transpose()?;
        call(py, || self.inner.end_episode(stream.0, attributes.as_ref()))
    }

    /// Removes the stream's open episode, if it has one, and returns how many steps that was.
    #[pyo3(signature = (stream = Stream(0)), text_signature = "($self, stream=0)")]
    fn discard_episode(&self, py: Python<'_>, stream: Stream) -> PyResult<u64> {
        call(py, || self.inner.discard_episode(stream.0))
    }

    /// Removes every step. The schema and the samplers stay, and checkpoints keep what they hold.
    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.clear())
    }

    /// Removes steps, commits, and returns how many of the ids were live. Other steps keep their
    /// ids, and checkpoints keep what they hold.
    fn remove(&self, ids: &Object<'_>) -> PyResult<u64> {
        let steps = arguments::ids(ids)?.values;
        call(ids.py(), || self.inner.remove(&steps))
    }

    /// As `remove`, for all steps of some episodes: ids, or entries of `episodes()`. Returns how
    /// many of the episodes had a live step.
    fn remove_episodes(&self, episodes: &Object<'_>) -> PyResult<u64> {
        let ids = arguments::episodes(episodes)?;
        call(episodes.py(), || self.inner.remove_episodes(ids))
    }

    /// Adds attributes to an episode or, with `None`, to the table, and commits. They replace those
    /// of their names.
    fn set_attributes(
        &self,
        episode: Option<&Object<'_>>,
        attributes: &Object<'_>,
    ) -> PyResult<()> {
        let (id, added) =
            (episode.map(arguments::episode).transpose()?, attributes_from(attributes)?);
        call(attributes.py(), || self.inner.set_attributes(id, &added))
    }

    /// Changes the capacity, commits, and returns how many steps the table's remover has taken to
    /// fit it. `None` is no limit.
    fn resize(&self, py: Python<'_>, capacity: Option<&Object<'_>>) -> PyResult<u64> {
        let capacity = arguments::optional_whole("capacity", capacity)?;
        call(py, || self.inner.resize(capacity))
    }

    /// Changes the rate limiter, or with `None` takes it away, and commits. Its counts start over, as
    /// if the table had just reached its minimum size.
    fn set_rate_limiter(&self, py: Python<'_>, limiter: Option<&Object<'_>>) -> PyResult<()> {
        let limiter = limiter.map(table_options::rate_limiter).transpose()?;
        call(py, || self.inner.set_rate_limiter(limiter))
    }

    /// Adds a field of the dtype and shape of `default`, and commits. That is the value of every step
    /// that has no other: those that are there, and later ones that are written without it. If it is
    /// `mutable`, `update` fills it in. For a ragged field, give a `Ragged` of one row.
    #[pyo3(signature = (name, default, *, mutable = true))]
    fn add_field(&self, name: &Object<'_>, default: &Object<'_>, mutable: bool) -> PyResult<()> {
        let (py, own) = (name.py(), arguments::field_name(name)?);
        let fields = Fields::of_one(name, default)?;
        let mut values = fields.values();
        let (Some((_, value)), None) = (values.next().filter(|one| one.0 == own), values.next())
        else {
            return Err(invalid("a default is one value; add each nested field by itself"));
        };
        call(py, || self.inner.add_field(&own, value, mutable))
    }

    /// Drops a field, or all that are nested under `name`, and commits. Later writes must leave it
    /// out. Checkpoints keep what they hold.
    fn drop_field(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] name: &str,
    ) -> PyResult<()> {
        call(py, || self.inner.drop_field(name))
    }

    /// Lets `update` overwrite a field, or all that are nested under `name`, and commits.
    fn make_mutable(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] name: &str,
    ) -> PyResult<()> {
        call(py, || self.inner.make_mutable(name))
    }

    /// Adds the episodes of another table, or only `episodes`, all or none, with their ends,
    /// attributes and priorities. Commits, and returns how many steps that was. Through a server, the
    /// source must be one of its tables.
    #[pyo3(signature = (source, *, episodes = None, fields = None))]
    fn copy_from(
        &self,
        source: &Bound<'_, Self>,
        episodes: Option<&Object<'_>>,
        fields: Option<&Object<'_>>,
    ) -> PyResult<u64> {
        let (selection, theirs) = (selection(fields, episodes)?, &source.get().inner);
        call(source.py(), || calls::copy(&*self.inner, &**theirs, &selection))
    }

    /// The live steps, or only those of `episodes`, as an Arrow stream that is read a few megabytes
    /// at a time. It has a row for each step, in order, with `id`, `episode` and `position`, and
    /// then what `get` returns.
    #[pyo3(signature = (*, fields = None, episodes = None))]
    fn scan(
        this: Bound<'_, Self>,
        fields: Option<&Object<'_>>,
        episodes: Option<&Object<'_>>,
    ) -> PyResult<Scan> {
        let (selection, table) = (selection(fields, episodes)?, &this.get().inner);
        // A wrong name is reported here, and not from within another library.
        call(this.py(), || table.scan(&selection))?;
        Ok(Scan { table: this.unbind(), selection })
    }

    #[pyo3(signature = (requested_schema = None))]
    fn __arrow_c_stream__<'py>(
        &self,
        py: Python<'py>,
        requested_schema: Option<&Object<'_>>,
    ) -> PyResult<arrow::Stream<'py>> {
        let _ = requested_schema;
        self.stream(py, &Selection::new())
    }

    /// The priorities of live steps, in the shape of `ids`.
    fn priorities<'py>(&self, ids: &Object<'py>) -> PyResult<Object<'py>> {
        let (py, given) = (ids.py(), arguments::ids(ids)?);
        shaped(py, call(py, || self.inner.priorities(&given.values))?, &given.shape)
    }

    /// The episode of each live step, and its position there: how many steps came before it,
    /// including any that have been removed. Both are int64, in the shape of `ids`.
    fn locate<'py>(&self, ids: &Object<'py>) -> PyResult<(Object<'py>, Object<'py>)> {
        let (py, given) = (ids.py(), arguments::ids(ids)?);
        let (episodes, positions) = call(py, || self.inner.locate(&given.values))?;
        let signed = |all: Vec<u64>| Vec::from_iter(all.into_iter().map(u64::cast_signed));
        Ok((
            shaped(py, signed(episodes), &given.shape)?,
            shaped(py, signed(positions), &given.shape)?,
        ))
    }

    /// Adds the steps of dataset files or folders, all or none, as `replaydb import` does.
    ///
    /// The command's options are keywords: `format`, `threads`, `again`, `fields`, `exclude`,
    /// `rename`, `cast`, `priority`, `max_episodes`, `episode_column`, `step_limit`, `join`,
    /// `split`, `last_row`, `done`, `realign`, `decode_images`, `jpeg_quality`, `from_table`,
    /// `episodes` and `resize`, which is `(height, width)` for every image, or those by field.
    ///
    /// A source that is already in the table is skipped with a warning, unless `again` is set.
    /// After Ctrl-C or a kill, the same import goes on where it was. A `dry_run` changes nothing.
    #[pyo3(signature = (*sources, dry_run = false, **options))]
    fn import_dataset<'py>(
        &self,
        py: Python<'py>,
        sources: &Bound<'py, pyo3::types::PyTuple>,
        dry_run: bool,
        options: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Object<'py>> {
        let sources: Vec<PathBuf> = encodable(sources.as_any())?;
        let import = options.into_iter().flatten().try_fold(Import::new(sources), import::set)?;
        import::report(py, &import::run(py, self.embedded("import_dataset")?, import, dry_run)?)
    }

    /// Commits, and writes the live steps to `path` as `"d4rl"`, `"npz"`, `"minari"`, `"lerobot"`
    /// or `"parquet"`; by default in the format of its extension. It replaces only an earlier export
    /// in that format, or with `overwrite` anything but a database. LeRobot needs `fps`, unless the
    /// table has that attribute.
    #[pyo3(signature = (path, *, format = None, overwrite = false, fps = None))]
    fn export<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = encodable)] path: PathBuf,
        #[pyo3(from_py_with = encodable)] format: Option<&str>,
        overwrite: bool,
        fps: Option<f64>,
    ) -> PyResult<Object<'py>> {
        let table = self.embedded("export")?;
        let ExportSummary { format, steps, episodes, notes, .. } = interruptible(py, |go_on| {
            let export = Export::new(path).overwrite(overwrite).on_progress(|_| go_on());
            table.export(set(set(export, format, Export::format), fps, Export::fps))
        })?;
        record(py, "ExportSummary")?.call1((format, steps, episodes, notes))
    }

    /// The ids of the live steps, oldest first.
    fn ids<'py>(&self, py: Python<'py>) -> PyResult<Ids<'py>> {
        Ok(call(py, || self.inner.ids())?.into_pyarray(py))
    }

    /// The stored fields of live steps, or only `fields`, with `next_<field>` if writes gave it.
    /// `windows`, `window_pad`, `resize` and `channels_first` are as for a sampler.
    #[pyo3(signature = (
        ids, *, fields = None, windows = None, window_pad = None, resize = None,
        channels_first = None
    ))]
    fn get<'py>(
        &self,
        ids: &Object<'py>,
        fields: Option<&Object<'_>>,
        windows: Option<&Object<'_>>,
        window_pad: Option<&Object<'_>>,
        resize: Option<&Object<'_>>,
        channels_first: Option<&Object<'_>>,
    ) -> PyResult<Object<'py>> {
        let names = ["fields", "windows", "window_pad", "resize", "channels_first"];
        let keywords = names.into_iter().zip([fields, windows, window_pad, resize, channels_first]);
        let options =
            GetOptions::of(sampler_options::parse(None, &keywords.into_py_dict(ids.py())?)?);
        let given = arguments::ids_up_to(ids, limits::MAX_BATCH_STEPS)?;
        if given.shape.len() > 1 {
            return Err(invalid(format!("ids must have one axis, not {}", given.shape.len())));
        }
        let batch = call(ids.py(), || self.inner.get_with(&given.values, &options))?;
        to_batch(ids.py(), batch, &Keys::default())
    }

    /// An episode's live steps in order, as `get` returns them.
    #[pyo3(signature = (id, *, fields = None))]
    fn episode<'py>(&self, id: &Object<'py>, fields: Option<&Object<'_>>) -> PyResult<Object<'py>> {
        let (number, names) = (whole("id", id)?, arguments::names("fields", fields)?);
        let names = names.as_ref().map(|all| Vec::from_iter(all.iter().map(String::as_str)));
        let batch = call(id.py(), || self.inner.episode(number, names.as_deref()))?;
        to_batch(id.py(), batch, &Keys::default())
    }

    /// The episodes that have a live step, in the order in which they began. This reads every
    /// reward. The list is also an Arrow stream, with a column for each attribute.
    fn episodes<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let class = record(py, "Episode")?;
        let entry = |info: EpisodeInfo| {
            let end = info.end.map(EndReason::name);
            let attributes = to_attributes(py, info.attributes)?;
            class.call1((info.id, info.len, info.total_reward, end, attributes, info.is_clipped))
        };
        let all = call(py, || self.inner.episodes())?.into_iter().map(entry);
        record(py, "Episodes")?.call1((all.collect::<PyResult<Vec<_>>>()?,))
    }

    /// The mean, standard deviation, minimum and maximum of each element, by field name: of every
    /// numeric field or only `fields`, over every live step or only those of `episodes`.
    ///
    /// `quantiles` lists shares from 0 to 1. With `by_channel`, an image has figures for each
    /// channel, from a sample of its frames.
    #[pyo3(signature = (fields = None, *, episodes = None, quantiles = None, by_channel = false))]
    fn statistics<'py>(
        &self,
        py: Python<'py>,
        fields: Option<&Object<'_>>,
        episodes: Option<&Object<'_>>,
        quantiles: Option<&Object<'_>>,
        by_channel: bool,
    ) -> PyResult<Bound<'py, PyDict>> {
        let shares = quantiles.map(|given| extract::<Vec<f64>>("quantiles", given)).transpose()?;
        let episodes = episodes.map(arguments::episodes).transpose()?;
        let fields = arguments::names("fields", fields)?;
        let all = interruptible(py, |go_on| {
            let options = StatisticsOptions::new().by_channel(by_channel).on_progress(|_| go_on());
            let options = set(options, shares, StatisticsOptions::quantiles);
            let options = set(options, fields, StatisticsOptions::fields);
            self.inner.statistics(set(options, episodes, StatisticsOptions::episodes))
        })?;
        let (by_name, class) = (PyDict::new(py), record(py, "Statistics")?);
        for Statistics { field, count, mean, std, min, max, quantiles, .. } in all {
            let [mean, std, min, max] = [mean, std, min, max].map(|v| shaped(py, v, field.shape()));
            let by_share = PyDict::new(py);
            for (share, values) in quantiles {
                by_share.set_item(share, shaped(py, values, field.shape())?)?;
            }
            by_name
                .set_item(field.name(), class.call1((mean?, std?, min?, max?, count, by_share))?)?;
        }
        Ok(by_name)
    }

    /// Overwrites mutable fields, all or none, and returns how many of the ids were live. Each of
    /// `values` has the shape of `ids` and then its field's.
    ///
    /// `ids` may be a batch's `step_ids`, whose padding is never live. Of two values for one step
    /// the later holds.
    fn update(&self, ids: &Object<'_>, values: &Object<'_>) -> PyResult<usize> {
        let given = arguments::ids(ids)?;
        let fields = Fields::new(values, &self.inner, Leading::Shape(&given.shape))?;
        let (steps, all) = (Value::from(&given.values).with_shape(&given.shape), fields.steps());
        call(ids.py(), || self.inner.update(steps, &all))
    }

    /// Sets priorities, one for each id or one for all, and returns how many of the ids were live.
    /// A priority that is NaN, infinite or negative refuses the whole call.
    fn update_priorities(&self, ids: &Object<'_>, priorities: &Object<'_>) -> PyResult<usize> {
        let steps = arguments::ids(ids)?.values;
        let priorities = arguments::priorities(priorities, steps.len())?;
        call(ids.py(), || self.inner.update_priorities(&steps, &priorities))
    }

    /// Makes a sampler. One with a `name` is saved with commits and checkpoints, and when asked
    /// for again goes on where it was.
    ///
    /// strategy: "uniform", "prioritized" or "shuffled" (each step once a round); or "fifo", "lifo",
    ///     "max_heap" or "min_heap", which take the first step in that order until it is removed.
    /// seed: makes the draws repeatable.
    /// alpha=0.6, beta=0.4, epsilon=1e-8: a step's mass is `(priority + epsilon) ** alpha`, and its
    ///     weight `(mass / least positive mass) ** -beta`.
    /// slice_length, slice_by="start" or "episode", pad=False: arrays of `(n, length, ...)` within
    ///     one episode. Short episodes are skipped or, once ended, padded and masked.
    /// stride: slices start only at an episode's first step, and at every `stride`th after it.
    /// across_episodes=False: slices run on across resets within a stream, marked by `is_first`.
    /// whole_episodes=False: each sample is an ended episode that has lost no step, and every array
    ///     is a `Ragged`. With `max_times_sampled`, each is used up whole.
    /// windows={field: offsets}, window_pad="edge" or "zero": a field at its own offsets from the
    ///     drawn step. Those outside the episode are padded, and false in `batch.masks[field]`.
    ///     A step whose window reaches one that is gone, or still to come, is not drawn.
    /// episodes: draws only from the episodes with these ids.
    /// ended_only=False: draws only from episodes that have ended.
    /// n_step, gamma=0.99, sum_rewards=True: `reward` is the discounted sum over the m steps left,
    ///     at most n, and `discount` is `gamma ** m`, or 0 if terminated. Unsummed, `reward` is
    ///     `(n, n_step)` with a `reward_mask`.
    /// frame_stack, frame_pad="repeat" or "zero": observations of `(n, depth, ...)`, oldest first.
    /// fields: only these arrays are decoded and returned.
    /// resize={field: (height, width)}, channels_first=False: for images, done while decoding.
    /// hindsight="future", "final" or "episode", compute_reward, hindsight_share=0.8, goal_fields:
    ///     relabels goals. `compute_reward(achieved, desired, rows)` gives the new rewards, and gets
    ///     one row for each single transition whose reward is needed.
    /// goals={name: Goal(...)}: `batch[name]` is the observation of the step itself, a later one or
    ///     any, and `batch.masks[name]` is true where it is the step itself.
    ///
    /// Slices, stacks, windows and `n_step` combine, also with hindsight or goals. An option without
    /// the one that it belongs to is an error.
    #[pyo3(signature = (name = None, **options))]
    fn sampler(
        this: Bound<'_, Self>,
        #[pyo3(from_py_with = encodable)] name: Option<&str>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Sampler> {
        let none = PyDict::new(this.py());
        let (options, table) =
            (sampler_options::parse(name, options.unwrap_or(&none))?, this.get());
        let inner = call(this.py(), || table.inner.sampler(options))?;
        Ok(Sampler { inner, table: this.unbind(), keys: Keys::default() })
    }

    /// The files, by name, through which LeRobot reads the table.
    fn _lerobot_meta(&self, py: Python<'_>, fps: Option<f64>) -> PyResult<Vec<(String, Vec<u8>)>> {
        match (&*self.inner as &dyn Any).downcast_ref::<replaydb::remote::Table>() {
            Some(served) => call(py, || served.lerobot_meta(fps)),
            None => {
                let table = self.embedded("a LeRobot dataset")?;
                call(py, || replaydb::lerobot_meta(table, fps))
            }
        }
    }

    /// How many of its steps were neither imported nor attached.
    fn _recorded_steps(&self, py: Python<'_>) -> PyResult<u64> {
        call(py, || self.inner.recorded_steps())
    }

    /// The same table, whose `extend` and `add_vector` cut episodes at discontinuities.
    fn _splitting(&self, py: Python<'_>) -> Self {
        Self { inner: self.inner.clone(), database: self.database.clone_ref(py), splits: true }
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        // A server's sizes would take a round trip, and a closed table has no count.
        let sizes = |table: &replaydb::Table| py.detach(|| (table.len().ok(), table.capacity()));
        let (steps, capacity) = self.embedded("len").map(sizes).unwrap_or_default();
        let steps =
            steps.map(|steps| format!(", {steps} step{}", if steps == 1 { "" } else { "s" }));
        let capacity = capacity.map(|capacity| format!(", capacity {capacity}"));
        let sizes: String = steps.into_iter().chain(capacity).collect();
        format!("<replaydb.Table {:?} of {}{sizes}>", self.name(), self.database.get().place())
    }
}

fn selection(fields: Option<&Object<'_>>, episodes: Option<&Object<'_>>) -> PyResult<Selection> {
    let selection = set(Selection::new(), arguments::names("fields", fields)?, Selection::fields);
    Ok(set(selection, episodes.map(arguments::episodes).transpose()?, Selection::episodes))
}

fn write<'py>(
    py: Python<'py>,
    fields: &Fields<'py>,
    priorities: Option<&Object<'_>>,
    (stream, splits, timeout): (Stream, bool, Option<f64>),
    store: impl FnOnce(&Steps<'_>) -> replaydb::Result<Option<Range<u64>>> + Send,
) -> PyResult<Option<Ids<'py>>> {
    let priorities =
        priorities.map(|given| arguments::priorities(given, fields.rows())).transpose()?;
    let all = set(fields.steps(), priorities.as_deref(), Steps::priorities);
    let all = all.stream(stream.0).split_at_discontinuities(splits).timeout(timeout_of(timeout)?);
    let ids = call(py, || Ok(store(&all)?.map(Vec::from_iter)))?;
    Ok(ids.map(|ids| ids.into_pyarray(py)))
}
