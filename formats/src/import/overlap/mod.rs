//! Which steps of a source the table already has, from an earlier import of a part of it, or of it
//! before it grew or changed.
//!
//! The steps themselves are compared, so nothing is stored for this. That takes reading both
//! sides, so it is done only for a source that has an earlier import's name or its first step.

mod digests;
mod earlier;
mod matching;

use std::collections::HashSet;

use engine::Table;
use engine::model::Result;
use rayon::prelude::*;

use super::planned::Planned;
use digests::{Digester, Heed};
use earlier::Earlier;
use matching::Matcher;

/// Notes in each source what `table` has of it, and skips those that have nothing else. Returns
/// the episodes of the skipped sources. It runs in the current rayon pool.
pub(super) fn find(table: &Table, sources: &mut [Planned], heed: Heed<'_>) -> Result<u64> {
    let Some(digester) = Digester::new(table, heed)? else { return Ok(0) };
    let mut earlier = Earlier::list(&digester)?;
    let first_steps: HashSet<u64> = earlier.iter().map(|import| import.first_step).collect();
    let labels: HashSet<&str> = earlier.iter().flat_map(Earlier::labels).collect();
    let is_suspect = |source: &Planned| {
        heed()?;
        Ok(!source.is_skipped
            && (source.labels().iter().any(|label| labels.contains(&**label))
                || digester.first_step_of(source).is_some_and(|step| first_steps.contains(&step))))
    };
    let suspects: Vec<bool> = sources.par_iter().map(is_suspect).collect::<Result<_>>()?;
    let Some(last) = suspects.iter().rposition(|&is_suspect| is_suspect) else { return Ok(0) };

    // A limit counts the episodes that are known too, and so those of every source before them.
    let limit = sources[last].listing.options.choices.max_episodes;
    let (mut room, mut skipped_episodes) = (limit.unwrap_or(u64::MAX), 0);
    for (source, is_suspect) in sources.iter_mut().zip(suspects).take(last + 1) {
        if room == 0 || source.is_skipped || !(is_suspect || limit.is_some()) {
            continue;
        }
        let steps = digester.steps_of(source, room)?;
        room -= steps.episodes.len() as u64;
        if !is_suspect {
            continue;
        }
        let (mut matcher, labels) = (Matcher::new(&steps)?, source.labels());
        let mut stale_steps = 0;
        for import in &mut earlier {
            if import.labels().any(|label| labels.contains(label)) || matcher.has(import.first_step)
            {
                let is_clipped = import.is_clipped;
                stale_steps += matcher.take(import.steps(&digester)?, is_clipped);
            }
        }
        source.known = matcher.known();
        let lacked = source.known.lacked_of(steps.digests.len() as u64);
        source.is_skipped = source.known.steps() > 0 && lacked == 0;
        skipped_episodes += if source.is_skipped { source.known.episodes } else { 0 };
        source.warnings.extend(matcher.doubt());
        if stale_steps > 0 && room > 0 {
            source.warnings.push(format!(
                "{stale_steps} steps that were imported with some of its episodes are not in it, \
                 and stay in the table; if it has changed, import it into a new table"
            ));
        }
    }
    Ok(skipped_episodes)
}
