//! `remove` and `resize`.

use indicatif::HumanCount;
use replaydb::{Database, Table};
use serde_json::json;

use crate::arguments::{OneTable, Remove, Resize};
use crate::output::{Outcome, Report, count};

pub fn remove(Remove { from, episodes }: &Remove) -> Outcome {
    edit(from, |table| {
        let before = table.len()?;
        let episodes = table.remove_episodes(episodes.iter().cloned().flatten())?;
        let (steps, left) = table.len().map(|left| (before - left, left))?;
        let removed = format!("{} of {}", count(episodes, "episode"), count(steps, "step"));
        let line = format!("table {}: removed {removed}; {} left", table.name(), HumanCount(left));
        let json = json!({"removed_episodes": episodes, "removed_steps": steps, "steps": left});
        Ok(Report::new(vec![line], json))
    })
}

pub fn resize(Resize { of, capacity }: &Resize) -> Outcome {
    edit(of, |table| {
        let evicted = table.resize(capacity.0)?;
        let limit =
            capacity.0.map_or("no capacity".into(), |n| format!("capacity {}", HumanCount(n)));
        let line = format!("table {}: {limit}; {} evicted", table.name(), count(evicted, "step"));
        let json = json!({"capacity": capacity.0, "evicted_steps": evicted, "steps": table.len()?});
        Ok(Report::new(vec![line], json))
    })
}

fn edit(
    OneTable { db: path, table: name }: &OneTable,
    change: impl Fn(&Table) -> Outcome,
) -> Outcome {
    let db = Database::options().create(false).open(path)?.outside_the_run();
    // Asking for it by name would create it.
    let tables = db.tables()?;
    let Some(table) = tables.iter().find(|table| table.name() == name) else {
        let names = Vec::from_iter(tables.iter().map(Table::name));
        return Err(
            format!("{}: there is no table {name:?}, only {names:?}", path.display()).into()
        );
    };
    let report = change(table)?;
    db.close()?;
    Ok(report)
}
