//! Fields that are meant to end episodes, but are not named as the flags are.

use crate::model::schema::{NEXT_PREFIX, TERMINATED, TRUNCATED};
use crate::model::{NamedValue, Result, bail};

/// What other libraries call each flag. Those for an end of either kind are with the first.
const OTHER_NAMES: [(&str, &str); 2] = [
    (
        TERMINATED,
        "terminated terminateds terminal terminals is_terminal termination terminations done dones \
         is_done not_done not_dones is_last",
    ),
    (TRUNCATED, "truncated truncateds truncation truncations timeout timeouts timelimit.truncated"),
];

/// Refuses a first write that would store an episode's end as a plain field.
pub(super) fn check_flag_names(values: &[NamedValue<'_>]) -> Result<()> {
    let is_given = |flag: &str| values.iter().any(|(name, _)| *name == flag);
    for (name, _) in values.iter().filter(|(_, value)| value.dtype.size().is_some()) {
        let lowercase = name.to_lowercase();
        let own = [NEXT_PREFIX, "next/"].iter().find_map(|next| lowercase.strip_prefix(next));
        let own = own.unwrap_or(&lowercase);
        let group = own.split_once('/').map_or(own, |(group, _)| group);
        let meant = OTHER_NAMES.iter().find(|(_, names)| names.split(' ').any(|n| n == group));
        if let Some((flag, _)) = meant.filter(|(flag, _)| !is_given(flag)) {
            bail!(
                InvalidInput,
                "field {name:?} would end no episode: only {TERMINATED:?} and {TRUNCATED:?} do, each \
                 as one number a step; give {flag:?} in its place or beside it, or declare {name:?} \
                 in the table's schema if it is a plain field"
            );
        }
    }
    Ok(())
}
