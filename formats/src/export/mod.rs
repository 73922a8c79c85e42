//! Writing a table in formats that other programs read.
//!
//! A format names its arrays in a [`layout::OutputLayout`], and fills them from a scan of one
//! [`Exported`] state of the table.

mod d4rl;
mod destination;
mod exported;
mod hdf5;
mod layout;
mod lerobot;
mod minari;
mod npz;
mod parquet;
mod scan;
mod spaces;

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use engine::Table;
use engine::model::{Context, Progress, Result, bail, error, interrupt};
use engine::seam::Exporter;

use destination::Destination;
use exported::Exported;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Format {
    D4rl,
    Npz,
    Minari,
    LeRobot,
    Parquet,
}

impl Format {
    const ALL: [Self; 5] = [Self::D4rl, Self::Npz, Self::Minari, Self::LeRobot, Self::Parquet];

    fn name(self) -> &'static str {
        match self {
            Self::D4rl => "d4rl",
            Self::Npz => "npz",
            Self::Minari => "minari",
            Self::LeRobot => "lerobot",
            Self::Parquet => "parquet",
        }
    }

    fn choose(name: Option<&str>, path: &Path) -> Result<Self> {
        let known = Self::ALL.map(Self::name).join(", ");
        if let Some(name) = name {
            let unknown = || error!(InvalidInput, "there is no format {name:?}, only {known}");
            return Self::ALL.into_iter().find(|format| format.name() == name).ok_or_else(unknown);
        }
        match path.extension().unwrap_or_default().to_ascii_lowercase().to_str() {
            Some("hdf5" | "h5") => Ok(Self::D4rl),
            Some("npz") => Ok(Self::Npz),
            Some("parquet") => Ok(Self::Parquet),
            _ => Err(error!(
                InvalidInput,
                "its name does not say which format to write; give --format, one of {known}"
            )),
        }
    }
}

/// Settings for [`Table::export`].
///
/// It commits, and writes the live steps of that commit, episode by episode, while work goes on.
/// A read-only database exports the writer's last commit.
///
/// The result appears by a rename once it is durable, and until then what was there stays. It
/// replaces only an earlier export in the same format, unless [`Export::overwrite`] is set.
///
/// ```
/// use replaydb::{Database, Export, Steps};
///
/// # let folder = tempfile::tempdir()?;
/// let table = Database::open(folder.path().join("run.replay"))?.table("online")?;
/// table.extend(&Steps::new().with("observation", &[1, 2, 3]))?;
/// let summary = table.export(Export::new(folder.path().join("run.parquet")))?;
/// assert_eq!((summary.format, summary.steps, summary.episodes), ("parquet", 3, 1));
/// assert_eq!(summary.notes, ["1 open or cut episode is marked as truncated"]);
/// # Ok::<(), replaydb::Error>(())
/// ```
#[must_use]
pub struct Export<'a> {
    path: PathBuf,
    format: Option<String>,
    overwrite: bool,
    lerobot: lerobot::Settings,
    progress: Progress<'a>,
}

impl<'a> Export<'a> {
    /// To `path`, in the format of its extension: `.hdf5` or `.h5`, `.npz`, or `.parquet`.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        let (format, overwrite, lerobot, progress) = Default::default();
        Self { path: path.into(), format, overwrite, lerobot, progress }
    }

    engine::setters! {
        /// `d4rl`, `npz`, `parquet`, or `minari` or `lerobot`, for which the path is a folder.
        fn format(name: impl Into<String>) => format = Some(name.into());
        /// For `lerobot`, the steps in a second; by default the table's attribute `fps`.
        fn fps(fps: f64) => lerobot.fps = Some(fps);
        /// Also replaces a file or a dataset that is not an earlier export, but no database.
        fn overwrite(overwrite: bool) => overwrite = overwrite;
        /// Calls `report` after each block with the share that is done, with no lock held. If it
        /// breaks, the export fails with
        /// [`ErrorKind::Interrupted`](engine::ErrorKind::Interrupted).
        fn on_progress(report: impl FnMut(f64) -> ControlFlow<()> + 'a)
            => progress = Progress::new(report);
    }
}

/// The files, by name, through which the Python package lets LeRobot read the steps from `table`.
#[doc(hidden)]
pub fn lerobot_meta(table: &Table, fps: Option<f64>) -> Result<Vec<(String, Vec<u8>)>> {
    table.database().commit()?;
    let (folder, mut interruption) = (tempfile::tempdir()?, Ok(()));
    let progress = Progress::new(|_| {
        interruption = interrupt::check();
        if interruption.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
    });
    let settings = lerobot::Settings { fps, is_meta_only: true };
    let written = Exported::new(table, progress)
        .and_then(|mut exported| lerobot::write(&mut exported, folder.path(), settings));
    interruption.and(written.at(|| table.place()))?;
    let read = |name: String| Ok((name.clone(), std::fs::read(folder.path().join(name))?));
    lerobot::all_files(folder.path()).map(|(name, _)| read(name)).collect()
}

/// What an export wrote.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ExportSummary {
    /// The format's name.
    pub format: &'static str,
    /// How many steps.
    pub steps: u64,
    /// How many episodes.
    pub episodes: u64,
    /// The size of the files.
    pub bytes: u64,
    /// What was filled in, renamed or left out, a sentence for each.
    pub notes: Vec<String>,
}

impl Exporter for Export<'_> {
    type Summary = ExportSummary;

    fn export_from(self, source: &Table) -> Result<ExportSummary> {
        let Export { path, format, overwrite, lerobot, progress } = self;
        let format = Format::choose(format.as_deref(), &path).at(|| path.display())?;
        if lerobot.fps.is_some() && format != Format::LeRobot {
            bail!(InvalidInput, "{}: only the format lerobot has a frame rate", path.display());
        }
        source.database().commit()?;
        let destination = Destination::new(&path, format, overwrite).at(|| path.display())?;
        let table = Exported::new(source, progress);
        let mut table = table.at(|| source.place())?;
        let ragged = table.stored.iter().find(|field| field.is_ragged());
        if let Some(field) = ragged.filter(|_| format != Format::Parquet) {
            bail!(
                InvalidInput,
                "{}: field {:?} is ragged, which {} cannot hold; export to Parquet, or copy the \
                 other fields into a table and export that",
                source.place(),
                field.name,
                format.name()
            );
        }
        let draft = destination.draft_path();
        let written = match format {
            Format::D4rl => d4rl::write(&mut table, &draft),
            Format::Npz => npz::write(&mut table, &draft),
            Format::Minari => minari::write(&mut table, &draft, &destination.path),
            Format::LeRobot => lerobot::write(&mut table, &draft, lerobot),
            Format::Parquet => parquet::write(&mut table, &draft),
        };
        let publish = |notes| {
            // Closing a large file takes a while, and an interruption meanwhile still counts.
            table.advance(0.0)?;
            let (steps, episodes) = (table.steps(), table.episodes.len() as u64);
            drop(table);
            let bytes = destination.publish()?;
            Ok(ExportSummary { format: format.name(), steps, episodes, bytes, notes })
        };
        written.and_then(publish).at(|| format!("cannot export to {}", path.display()))
    }
}
