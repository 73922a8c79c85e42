//! One source whose headers have been read, and what is to become of it.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use engine::model::{Attributes, Result, bail};

use super::fingerprint::size_of_files;
use super::known::KnownSteps;
use super::mapping::Mapping;
use super::readers::{self, Location};
use super::source::{Dataset, Listing, Opened, Options};
use crate::manifest::{FINGERPRINT, SOURCE};

pub(super) struct Planned {
    pub location: Location,
    pub listing: Listing,
    /// `None` once it has been closed.
    pub dataset: Option<Arc<dyn Dataset>>,
    pub mapping: Mapping,
    /// The most that a row takes on its way.
    pub row_bytes: usize,
    /// A hash of its content, and after a space any limit under which it is imported.
    pub fingerprint: String,
    /// The steps that the table already has, and what was odd about finding them.
    pub known: KnownSteps,
    pub warnings: Vec<String>,
    pub file_bytes: u64,
    pub is_fetched_whole: bool,
    pub is_skipped: bool,
}

impl Planned {
    pub fn new(location: &Location, mutable: &[String], options: Arc<Options>) -> Result<Self> {
        let (listing, dataset) = readers::open(location, options)?;
        Ok(Self {
            location: location.clone(),
            dataset: Some(dataset),
            mapping: Mapping::new(&listing, mutable)?,
            row_bytes: 0,
            fingerprint: String::new(),
            file_bytes: size_of_files(&listing)?,
            known: KnownSteps::default(),
            warnings: Vec::new(),
            is_fetched_whole: location.is_fetched_whole(),
            is_skipped: false,
            listing,
        })
    }

    pub fn open(&self) -> Opened {
        if let Some(dataset) = &self.dataset {
            return Ok(dataset.clone());
        }
        let (listing, dataset) = readers::open(&self.location, self.listing.options.clone())?;
        if listing != self.listing {
            bail!(InvalidInput, "it changed during the import");
        }
        Ok(dataset)
    }

    /// The steps that it has and the table lacks, which may be a guess.
    pub fn new_steps(&self) -> u64 {
        self.known.lacked_of(self.listing.steps)
    }

    /// How an error names one of its parts.
    pub fn place(&self, part: usize) -> String {
        match (self.location.path.display(), &*self.listing.parts[part].name) {
            (path, "") => path.to_string(),
            (path, name) => format!("{path}: {name}"),
        }
    }

    /// What an earlier import of it, or of one of its files, may be known by.
    pub fn labels(&self) -> HashSet<String> {
        let parts = self.listing.parts.iter().map(|part| Path::new(&part.name));
        let files = self.listing.files.iter().map(|file| &**file).chain(parts);
        let names = files.filter_map(|file| file.file_name()?.to_str());
        let labels = names.chain(self.fingerprint.split(' ').take(1)).map(Into::into);
        labels.chain([self.location.name()]).collect()
    }

    pub fn attributes(&self) -> Attributes {
        let name = self.location.name();
        [(SOURCE.into(), name.into()), (FINGERPRINT.into(), (*self.fingerprint).into())].into()
    }
}
