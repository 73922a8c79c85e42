//! What a scan has found in each column. Surveys of consecutive rows add up to that of them all.

use std::collections::HashMap;

use engine::model::limits::check_array_name;
use engine::model::{Result, bail};

use super::profile::Profile;

/// With each element of a vector that has a column for each.
const MAX_COLUMNS: usize = 1 << 16;

#[derive(Default)]
pub(super) struct LogSurvey {
    pub rows: u64,
    pub first_place: String,
    /// Each with its key, in the order of their first appearance.
    pub columns: Vec<(String, Profile)>,
    numbers: HashMap<String, usize>,
}

impl LogSurvey {
    /// The number of a column, which is added if it is new.
    pub fn column(&mut self, key: &str) -> Result<usize> {
        if let Some(&number) = self.numbers.get(key) {
            return Ok(number);
        }
        check_array_name(key)?;
        check_column_count(self.columns.len() + 1)?;
        let mut profile = Profile::default();
        if self.rows > 0 {
            profile.see_missing(|| self.first_place.clone());
        }
        self.numbers.insert(key.into(), self.columns.len());
        self.columns.push((key.into(), profile));
        Ok(self.columns.len() - 1)
    }

    pub fn append(&mut self, later: Self) -> Result<()> {
        if later.rows == 0 {
            return Ok(());
        }
        for (key, profile) in &mut self.columns {
            if !later.numbers.contains_key(key) {
                profile.see_missing(|| later.first_place.clone());
            }
        }
        for (key, profile) in later.columns {
            let number = self.column(&key)?;
            self.columns[number].1.append(profile);
        }
        if self.rows == 0 {
            self.first_place = later.first_place;
        }
        self.rows += later.rows;
        Ok(())
    }
}

pub(super) fn check_column_count(count: usize) -> Result<()> {
    if count > MAX_COLUMNS {
        bail!(InvalidInput, "it has more than {MAX_COLUMNS} columns, which is the limit");
    }
    Ok(())
}
