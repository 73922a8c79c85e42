use std::any::Any;
use std::path::PathBuf;
use std::sync::Arc;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use replaydb::remote::Client;
use replaydb::remote::calls::DatabaseCalls;
use replaydb::{
    BackupOptions, CompactOptions, ErrorKind, OpenOptions, ReportOptions, RestoreOptions,
    TableOptions,
};

use crate::arguments::{self, Object, encodable, optional_whole, seconds, set};
use crate::embedded::embedded;
use crate::errors::{call, invalid};
use crate::keywords::variant;
use crate::schema::{record, schema_from};
use crate::signals::interruptible;
use crate::table::Table;
use crate::table_options;

const SHOWN_TABLES: usize = 10;

/// Opens a database, or creates it. After a crash it opens at its last commit.
///
/// `cache_bytes` is the most private memory to spend on steps: 2 GiB by default, or a quarter of a
/// container's limit if that is less. Other steps are read where they lie. A thread commits
/// every `commit_interval` seconds; with `None`, only `commit`, checkpoints and closing do. A
/// table's open episodes are cut at its first write or batch, unless `keep_open` is set.
///
/// One process at a time can write, and a second open in that process shares the first. Any
/// number can open it `readonly`, and follow the writer's commits. With `checkpoint` it is read-only
/// too, and shows the tables as they were then.
#[pyfunction]
#[pyo3(signature = (
    path, *, readonly = false, cache_bytes = None, commit_interval = Some(1.0), threads = None,
    keep_open = false, checkpoint = None
), text_signature = "(path, *, readonly=False, cache_bytes=None, commit_interval=1.0, \
    threads=None, keep_open=False, checkpoint=None)")]
#[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
pub fn open<'py>(
    py: Python<'py>,
    #[pyo3(from_py_with = encodable)] path: PathBuf,
    readonly: bool,
    cache_bytes: Option<&Object<'_>>,
    commit_interval: Option<f64>,
    threads: Option<&Object<'_>>,
    keep_open: bool,
    #[pyo3(from_py_with = encodable)] checkpoint: Option<&str>,
) -> PyResult<Bound<'py, Database>> {
    let interval = commit_interval.map(|value| seconds("commit_interval", value)).transpose()?;
    let mut options = replaydb::Database::options()
        .read_only(readonly)
        .commit_interval(interval)
        .keep_open(keep_open);
    options = set(options, optional_whole("cache_bytes", cache_bytes)?, OpenOptions::cache_bytes);
    options = set(options, optional_whole("threads", threads)?, OpenOptions::threads);
    options = set(options, checkpoint, OpenOptions::checkpoint);
    let inner = call(py, || options.open(&path))?;
    let (path, is_read_only) = (std::path::absolute(path)?, readonly || checkpoint.is_some());
    Database { inner: Box::new(inner), path, is_read_only, connection: None }.into_python(py)
}

/// The trainer's bytes, from a file or else from a server's database. `listed` is as
/// `Database.checkpoints` has given it.
#[pyfunction]
pub fn checkpoint_state(py: Python<'_>, place: &Object<'_>, listed: &str) -> PyResult<Vec<u8>> {
    let checkpoint = serde_json::from_str(listed).map_err(invalid)?;
    if let Ok(served) = place.cast::<Database>() {
        let database = &served.get().inner;
        return call(py, || database.checkpoint_state(&checkpoint));
    }
    let path: PathBuf = place.extract()?;
    call(py, || replaydb::Database::checkpoint_state_in(&path, &checkpoint))
}

/// Connects to `replaydb serve` at "HOST:PORT", "grpc+tls://HOST:PORT" or "unix:PATH". The result
/// does all that an opened database does, except what names a file.
///
/// Each connection has its own streams. If the server restarts, calls wait for it for up to
/// `timeout` seconds, and the writes that it has lost are sent again; each lands once. `ca_file`
/// turns on TLS, trusting only its certificates. Without a `token`, the server must be this user's.
///
/// With `write_batch`, up to so many writes are sent together, at the latest after 50 ms. Those
/// that are held back return `None`, and if one is refused, a later write or commit raises for it.
#[pyfunction]
#[pyo3(signature = (address, *, token = None, ca_file = None, timeout = 30.0, write_batch = None))]
pub fn connect<'py>(
    py: Python<'py>,
    #[pyo3(from_py_with = encodable)] address: &str,
    #[pyo3(from_py_with = encodable)] token: Option<&str>,
    #[pyo3(from_py_with = encodable)] ca_file: Option<PathBuf>,
    timeout: f64,
    write_batch: Option<&Object<'_>>,
) -> PyResult<Bound<'py, Database>> {
    let trusted = ca_file.as_ref().map(std::path::absolute).transpose()?;
    let connection = Some(Connection { token: token.map(Into::into), ca_file: trusted, timeout });
    let mut options = Client::options().timeout(seconds("timeout", timeout)?);
    options = set(options, token, |options, token| options.token(token));
    options = set(options, ca_file, |options, path| options.ca_file(path));
    options = options.write_batch(optional_whole("write_batch", write_batch)?.unwrap_or(1));
    let client = call(py, || options.connect(address))?;
    Database { inner: Box::new(client), path: PathBuf::new(), is_read_only: false, connection }
        .into_python(py)
}

/// Whether `open` would refuse it as a server's address.
#[pyfunction]
pub fn is_address(#[pyo3(from_py_with = encodable)] text: &str) -> bool {
    replaydb::refuse_address(text.as_ref()).is_err()
}

/// The keywords with which another process can `connect` in the same way.
#[derive(Clone, IntoPyObject)]
struct Connection {
    token: Option<String>,
    ca_file: Option<PathBuf>,
    timeout: f64,
}

/// One file of tables, priorities, samplers and checkpoints, from `replaydb.open` or
/// `replaydb.connect`.
///
/// It commits and closes at the end of a `with` block, at `close`, once nothing refers to it or to
/// its tables, or when the interpreter exits.
#[pyclass(frozen, weakref, module = "replaydb")]
pub struct Database {
    inner: Box<dyn DatabaseCalls>,
    /// Empty for a server's.
    path: PathBuf,
    #[pyo3(get, name = "_is_read_only")]
    is_read_only: bool,
    #[pyo3(get, name = "_connection")]
    connection: Option<Connection>,
}

impl Database {
    fn into_python(self, py: Python<'_>) -> PyResult<Bound<'_, Self>> {
        let database = Bound::new(py, self)?;
        py.import("replaydb._lifetime")?.call_method1("close_at_exit", (&database,))?;
        Ok(database)
    }

    fn embedded(&self, what: &str) -> PyResult<&replaydb::Database> {
        embedded(&*self.inner, what)
    }

    fn client(&self) -> Option<&Client> {
        (&*self.inner as &dyn Any).downcast_ref()
    }

    pub fn place(&self) -> String {
        self.address().map_or_else(|| format!("{:?}", self.path), |address| format!("{address:?}"))
    }
}

#[pymethods]
impl Database {
    /// The file's absolute path. A server does not tell.
    #[getter]
    fn path(&self) -> PyResult<&PathBuf> {
        self.embedded("the file's path").map(|_| &self.path)
    }

    /// The server's address, or `None` if the file is open in this process.
    #[getter]
    fn address(&self) -> Option<&str> {
        self.client().map(Client::address)
    }

    /// Gets a table, or creates it. A setting that is left out keeps its stored value, and one that
    /// contradicts it is an error.
    ///
    /// `schema` maps names to `(dtype, shape)`, where a first side of `None` varies from step to step;
    /// without it the first write decides. `mutable` names
    /// the fields that `Table.update` can overwrite. `on_discontinuity` is "error" (the default) or
    /// "split". `images` maps fields to "jpeg", which is lossy, or "png": their frames are stored as
    /// such files, and may also be given as files, in `bytes`. A new step's priority is the "largest_seen" (the default) or the "largest_live".
    ///
    /// Beyond `capacity` steps, the `remover` takes some: "fifo" (the default), "lifo", "min_heap",
    /// "max_heap", "uniform", or "prioritized", by `priority ** remover_alpha`. A step is also
    /// removed once it has been drawn `max_times_sampled` times. With a `rate_limiter`, writes and
    /// batches wait for each other.
    #[pyo3(signature = (
        name = "default", *, capacity = None, schema = None, mutable = None, images = None,
        on_discontinuity = None, default_priority = None, remover = None, remover_alpha = None, rate_limiter = None,
        max_times_sampled = None
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn table(
        this: Bound<'_, Self>,
        #[pyo3(from_py_with = encodable)] name: &str,
        capacity: Option<&Object<'_>>,
        schema: Option<&Object<'_>>,
        mutable: Option<&Object<'_>>,
        images: Option<&Object<'_>>,
        #[pyo3(from_py_with = encodable)] on_discontinuity: Option<&str>,
        #[pyo3(from_py_with = encodable)] default_priority: Option<&str>,
        #[pyo3(from_py_with = encodable)] remover: Option<&str>,
        remover_alpha: Option<f64>,
        rate_limiter: Option<&Object<'_>>,
        max_times_sampled: Option<&Object<'_>>,
    ) -> PyResult<Table> {
        let mut options = TableOptions::new();
        if let Some(remover) = table_options::remover(remover, remover_alpha)? {
            options = options.remover(remover).keep_remover_alpha(remover_alpha.is_none());
        }
        let (py, times) = (this.py(), optional_whole("max_times_sampled", max_times_sampled)?);
        let limiter = rate_limiter.map(table_options::rate_limiter).transpose()?;
        // An empty list counts as left out.
        let mutable = arguments::names("mutable", mutable)?.filter(|all| !all.is_empty());
        let action = on_discontinuity.map(|given| variant(py, "on_discontinuity", given));
        let rule = default_priority.map(|given| variant(py, "default_priority", given));
        options = set(options, limiter, TableOptions::rate_limiter);
        options = set(options, times, TableOptions::max_times_sampled);
        options = set(options, optional_whole("capacity", capacity)?, TableOptions::capacity);
        options = set(options, schema.map(schema_from).transpose()?, TableOptions::schema);
        options = set(options, mutable, TableOptions::mutable);
        options =
            set(options, images.map(table_options::images).transpose()?, TableOptions::images);
        options = set(options, action.transpose()?, TableOptions::on_discontinuity);
        options = set(options, rule.transpose()?, TableOptions::default_priority);
        let database = &this.get().inner;
        Ok(Table::new(call(py, || database.table_with(name, options))?, this.unbind()))
    }

    /// Makes `table` of the database at `path` a table of this one, under `name` or else its own,
    /// without copying its steps. They are read-only. Priorities, samplers and checkpoints are kept
    /// here, so any number of runs can share one dataset.
    ///
    /// It stays attached. It has the steps that the source had then, and none that are added later.
    /// If the source is missing, or those steps have changed, using the table is an error.
    /// Attaching it again is harmless, and says where a source has been moved or copied to.
    #[pyo3(signature = (path, *, table = "default", name = None))]
    fn attach(
        this: Bound<'_, Self>,
        #[pyo3(from_py_with = encodable)] path: PathBuf,
        #[pyo3(from_py_with = encodable)] table: &str,
        #[pyo3(from_py_with = encodable)] name: Option<&str>,
    ) -> PyResult<Table> {
        let database = this.get().embedded("attach")?;
        let inner = call(this.py(), || database.attach(path, table, name.unwrap_or(table)))?;
        Ok(Table::new(Arc::new(inner), this.unbind()))
    }

    /// Every table, oldest first.
    fn tables(this: Bound<'_, Self>) -> PyResult<Vec<Table>> {
        let database = &this.get().inner;
        let tables = call(this.py(), || database.tables())?;
        Ok(tables.into_iter().map(|inner| Table::new(inner, this.clone().unbind())).collect())
    }

    /// Gives a table another name, and commits. Its ids and samplers stay. Through a server, get
    /// the table again by its new name.
    fn rename_table(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] old: &str,
        #[pyo3(from_py_with = encodable)] new: &str,
    ) -> PyResult<()> {
        call(py, || self.inner.rename_table(old, new))
    }

    /// Deletes a table, and commits. Checkpoints keep what they hold, and restoring one brings it
    /// back.
    fn delete_table(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] name: &str,
    ) -> PyResult<()> {
        call(py, || self.inner.delete_table(name))
    }

    /// Counts and rates of writes and samples, cache hits, and waits for rate limiters, since the
    /// file was opened.
    fn metrics<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        let metrics = call(py, || self.inner.metrics())?;
        py.import("json")?
            .call_method1("loads", (serde_json::to_string(&metrics).map_err(invalid)?,))
    }

    /// Makes all tables, priorities and named samplers durable, as of one moment.
    ///
    /// Through a server it then raises, once, if an earlier write or update was refused or lost.
    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.commit())
    }

    /// Commits and closes. Closing again does nothing, and so does closing in a forked child.
    fn close(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.close())
    }

    /// Commits, and keeps that moment under `name` with the trainer's own bytes. It replaces a
    /// checkpoint of that name, and the run resumes from it unless it has no state while the last had.
    ///
    /// Of the checkpoints that were made with `keep_last`, all but that many of the newest are deleted.
    #[pyo3(signature = (name, state = None, *, keep_last = None),
        text_signature = "($self, name, state=b'', *, keep_last=None)")]
    fn checkpoint(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] name: &str,
        state: Option<&Object<'_>>,
        keep_last: Option<&Object<'_>>,
    ) -> PyResult<()> {
        let keep_last = optional_whole("keep_last", keep_last)?.unwrap_or(usize::MAX);
        let state = state.map(|state| arguments::bytes("state", state)).transpose()?;
        let state = state.as_ref().map_or(&[][..], |state| state.as_bytes());
        call(py, || self.inner.checkpoint_keeping_last(name, state, keep_last))
    }

    /// A checkpoint that `resume` does not go on from, and that does not make this opening the run.
    fn _checkpoint_outside_run(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] name: &str,
        state: &[u8],
    ) -> PyResult<()> {
        call(py, || self.inner.checkpoint_outside_run(name, state.into()))
    }

    /// The checkpoints, oldest first.
    fn checkpoints<'py>(this: Bound<'py, Self>) -> PyResult<Vec<Object<'py>>> {
        let (py, own) = (this.py(), this.get());
        // An entry must not keep a file open.
        let place = match own.client() {
            Some(_) => this.clone().into_any(),
            None => own.path.as_path().into_pyobject(py)?,
        };
        let class = record(py, "Checkpoint")?;
        let entry = |info: replaydb::CheckpointInfo| {
            let listed = serde_json::to_string(&info).map_err(invalid)?;
            class.call1((info.name, info.created, info.state_bytes, (&place, listed)))
        };
        call(py, || own.inner.checkpoints())?.into_iter().map(entry).collect()
    }

    /// The checkpoint that it has been opened at, if any.
    #[getter]
    fn _checkpoint(&self) -> Option<&str> {
        self.embedded("").ok()?.checkpoint_name()
    }

    /// Deletes a checkpoint, and frees what only it held.
    fn delete_checkpoint(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] name: &str,
    ) -> PyResult<()> {
        call(py, || self.inner.delete_checkpoint(name))
    }

    /// Puts all tables, or only `tables`, back as they were at a checkpoint, the newest by default.
    /// Returns the trainer's bytes. Table and sampler objects stay usable.
    ///
    /// Open episodes are cut. A trainer that also restores its environments sets `keep_open`, and
    /// then goes on exactly as if it had never stopped.
    #[pyo3(signature = (name = None, *, tables = None, keep_open = false))]
    fn restore<'py>(
        &self,
        py: Python<'py>,
        #[pyo3(from_py_with = encodable)] name: Option<&str>,
        tables: Option<&Object<'_>>,
        keep_open: bool,
    ) -> PyResult<Bound<'py, PyBytes>> {
        let options = name.map_or_else(RestoreOptions::newest, RestoreOptions::named);
        let options = set(options, arguments::names("tables", tables)?, RestoreOptions::tables);
        Ok(PyBytes::new(py, &call(py, || self.inner.restore_with(&options.keep_open(keep_open)))?))
    }

    /// Goes back to the state that the last restore displaced, which is kept until the next
    /// checkpoint, or the next restore that displaces anything.
    fn undo_restore(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.undo_restore())
    }

    /// Goes back to the trainer's last checkpoint, or to the one that has been restored since, and
    /// returns the trainer's bytes. On a first run it returns `None`.
    ///
    /// It rewinds only what the run itself wrote. A table that anyone else has changed since is left
    /// as it is, apart from its samplers, with a `ResumeWarning`.
    ///
    /// A first run gets a checkpoint named "initial", so create the tables first. If the run dies or
    /// raises before it makes its own, it starts over from there, and its steps are kept as the checkpoint
    /// "set-aside". If it closes, they stay in the tables.
    #[pyo3(signature = (*, keep_open = false))]
    fn resume(&self, py: Python<'_>, keep_open: bool) -> PyResult<Option<Vec<u8>>> {
        let (state, notices) = self._resume_from(py, None, keep_open)?;
        let category = py.import("replaydb._errors")?.getattr("ResumeWarning")?;
        for notice in notices {
            py.import("warnings")?.call_method1("warn", (notice, &category))?;
        }
        Ok(state)
    }

    /// As `resume`, but from the checkpoint `name` if there is one, and with what it would warn of.
    fn _resume_from(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] name: Option<&str>,
        keep_open: bool,
    ) -> PyResult<(Option<Vec<u8>>, Vec<String>)> {
        let options = name.map_or_else(RestoreOptions::newest, RestoreOptions::named);
        let options = options.keep_open(keep_open);
        let resumed = call(py, || self.inner.resume_quietly(&options))?;
        Ok((resumed.state, resumed.notices))
    }

    /// The name of the checkpoint that `resume` goes on from.
    fn _resume_point(&self, py: Python<'_>) -> PyResult<Option<String>> {
        let all = call(py, || self.inner.checkpoints())?;
        Ok(all.into_iter().find(|info| info.is_resume_point).map(|info| info.name))
    }

    /// Commits, and copies that commit and the checkpoints, or only `checkpoint`, to `path` while
    /// other threads go on. A run resumes from the copy as it would from this file.
    ///
    /// The copy appears once it is whole. Without `overwrite` it replaces only an earlier backup of
    /// this database, and copies only what that lacks. It never replaces a database that is being
    /// written to.
    #[pyo3(signature = (path, *, checkpoint = None, overwrite = false))]
    fn backup(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] path: PathBuf,
        #[pyo3(from_py_with = encodable)] checkpoint: Option<&str>,
        overwrite: bool,
    ) -> PyResult<()> {
        let db = self.embedded("backup")?;
        interruptible(py, |go_on| {
            let options = BackupOptions::new().overwrite(overwrite).on_progress(|_| go_on());
            db.backup(path, set(options, checkpoint, BackupOptions::checkpoint))
        })
    }

    /// Writes one HTML page that describes the tables, or only `table`, and the checkpoints. It
    /// replaces only an earlier report, or with `overwrite` any file but a database.
    #[pyo3(signature = (path, *, table = None, overwrite = false))]
    fn report(
        &self,
        py: Python<'_>,
        #[pyo3(from_py_with = encodable)] path: PathBuf,
        #[pyo3(from_py_with = encodable)] table: Option<&str>,
        overwrite: bool,
    ) -> PyResult<()> {
        let db = self.embedded("report")?;
        interruptible(py, |go_on| {
            let options = ReportOptions::new().overwrite(overwrite).on_progress(|_| go_on());
            db.report(path, set(options, table, ReportOptions::table))
        })
    }

    /// Commits, frees what an unfinished import has staged, and returns the file's free space to the
    /// file system, with the values of removed steps. Commits wait meanwhile, and reads go on.
    fn compact(&self, py: Python<'_>) -> PyResult<()> {
        if let Some(client) = self.client() {
            return call(py, || client.compact());
        }
        let db = self.embedded("compact")?;
        interruptible(py, |go_on| db.compact(CompactOptions::new().on_progress(|_| go_on())))
    }

    /// Rises whenever step ids are rewound, by a restore or a crash.
    #[getter]
    fn epoch(&self, py: Python<'_>) -> PyResult<u64> {
        call(py, || self.inner.epoch())
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_kind, exception, _traceback, /))]
    fn __exit__(
        this: &Bound<'_, Self>,
        _kind: &Object<'_>,
        exception: &Object<'_>,
        _traceback: &Object<'_>,
    ) -> PyResult<()> {
        this.py().import("replaydb._lifetime")?.call_method1("close", (this, exception)).map(drop)
    }

    fn _abandon_run(&self, py: Python<'_>) -> PyResult<()> {
        call(py, || self.inner.abandon_run())
    }

    fn _has_others_imports_since(
        &self,
        py: Python<'_>,
        checkpoint: &str,
        table: &str,
    ) -> PyResult<bool> {
        call(py, || self.inner.has_others_imports_since(checkpoint, table))
    }

    fn __repr__(&self, py: Python<'_>) -> String {
        let mode = if self.is_read_only { ", read-only" } else { "" };
        let contents = match self.client() {
            Some(client) if client.is_closed() => ", closed".into(),
            // Asking a server could take as long as it is away.
            Some(_) => String::new(),
            None => match py.detach(|| self.inner.tables()) {
                Ok(tables) => {
                    let names = Vec::from_iter(tables.iter().take(SHOWN_TABLES).map(|t| t.name()));
                    match tables.len() - names.len() {
                        0 => format!(", tables {names:?}"),
                        more => format!(", tables {names:?} and {more} more"),
                    }
                }
                Err(error) if error.kind() == ErrorKind::Closed => ", closed".into(),
                Err(_) => ", failed".into(),
            },
        };
        format!("<replaydb.Database {}{mode}{contents}>", self.place())
    }
}
