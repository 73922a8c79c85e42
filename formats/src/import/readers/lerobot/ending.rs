//! How an episode ends, by its last row.

use engine::model::schema::{TERMINATED, TRUNCATED};
use engine::model::{End, Result, bail};

use crate::containers::arrow::Leaves;
use crate::import::source::{CUT, Done, Listing, SourceColumn, terminated_if};

const DONE: &str = "next.done";
const TIMED_OUT: &str = "next.truncated";
const ALL_TRUNCATED: &str = "\"next.done\" does not say why an episode ended, so all are truncated; \
    --done terminated takes it for a termination";

/// The keys of the columns that tell.
pub(super) struct Endings {
    /// Those that become the table's flags, by their own names or by new ones.
    flags: Vec<String>,
    /// If [`DONE`] means terminated, that, and then any that says it was a time limit after all.
    reasons: Vec<String>,
}

impl Endings {
    /// `keys` are those of all the table's columns.
    pub fn new(keys: &[String], listing: &mut Listing) -> Result<Self> {
        let (options, has) = (listing.options.clone(), |key: &&str| keys.iter().any(|k| k == key));
        let terminates = options.done() == Some(Done::Terminated);
        if terminates && !has(&DONE) {
            bail!(InvalidInput, "it has no {DONE:?}, which could mean terminated");
        }
        let is_flag = |SourceColumn { key, field, .. }: &&SourceColumn| {
            [TERMINATED, TRUNCATED].contains(&options.name_of(key, &field.name).as_str())
        };
        let flags = Vec::from_iter(listing.columns.iter().filter(is_flag).map(|c| c.key.clone()));
        listing.note_if(options.done().is_none() && has(&DONE) && flags.is_empty(), ALL_TRUNCATED);
        let reasons = [DONE, TIMED_OUT].into_iter().filter(|key| terminates && has(key));
        Ok(Self { flags, reasons: reasons.map(Into::into).collect() })
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.flags.iter().chain(&self.reasons).map(String::as_str)
    }

    /// What an episode gets beside its last row's own flags, for any row of `leaves` as that.
    pub fn of_rows(&self, leaves: &Leaves) -> Result<impl Fn(usize) -> End + use<>> {
        let read = |keys: &[String]| -> Result<Vec<Vec<f64>>> {
            keys.iter().map(|key| leaves.numbers(key)).collect()
        };
        let (flags, reasons) = (read(&self.flags)?, read(&self.reasons)?);
        Ok(move |row: usize| {
            let is_set = |column: &Vec<f64>| column.get(row).is_some_and(|&flag| flag != 0.0);
            let [is_done, is_timed_out] = [0, 1].map(|n| reasons.get(n).is_some_and(is_set));
            if flags.iter().any(is_set) { CUT } else { terminated_if(is_done && !is_timed_out) }
        })
    }
}
