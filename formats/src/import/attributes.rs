//! Which of its sources' own attributes a table has after an import.

use engine::model::Attributes;

use super::planned::Planned;
use crate::lerobot::{FEATURES, STATISTICS};

/// An attribute describes every step, so where steps come from sources that differ in one, it goes.
/// Returns a warning for each of those that a user would miss.
pub(super) fn merge<'a>(
    table: &mut Attributes,
    mut has_steps: bool,
    sources: impl Iterator<Item = &'a Planned>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    for given in sources.map(|source| &source.listing.attributes) {
        if !std::mem::replace(&mut has_steps, true) {
            table.remove(STATISTICS);
            table.extend(given.clone());
            continue;
        }
        if table.get(STATISTICS) != given.get(STATISTICS) {
            table.remove(STATISTICS);
        }
        // Features differ in how their videos were encoded, and their names hold all the same.
        for (name, value) in given.iter().filter(|given| given.0 != FEATURES) {
            if let Some(own) = table.get(name).filter(|&own| own != value) {
                warnings.push(format!(
                    "its {name:?} is {value:?} and the table's was {own:?}, so the table now has none"
                ));
                table.remove(name);
            }
        }
    }
    warnings
}
