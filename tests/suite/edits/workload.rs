//! Random operations, of which some must be refused.

use rand::RngExt;
use rand::rngs::StdRng;
use rand::seq::{IndexedRandom, IteratorRandom};

use super::contents::{Name, names};
use super::operations::{Change, Operation};
use super::plain::{Plain, Row, Tags, World};

pub fn some<T>(all: impl IntoIterator<Item = T>, random: &mut StdRng) -> Vec<T> {
    let chance = *[0.05, 0.3, 0.9, 1.0].choose(random).unwrap();
    all.into_iter().filter(|_| random.random_bool(chance)).collect()
}

fn capacity(random: &mut StdRng) -> Option<u64> {
    *[None, None, Some(3), Some(60), Some(400)].choose(random).unwrap()
}

fn table_name(random: &mut StdRng) -> String {
    format!("t{}", random.random_range(0..4))
}

pub fn next_operation(world: &World, random: &mut StdRng) -> Operation {
    let (present, name) = (world.present(), table_name(random));
    let saved = world.checkpoints.keys().choose(random);
    match if present.is_empty() { 0 } else { random.random_range(0..100) } {
        0..5 if !world.has(&name) && present.len() < 3 => {
            let has_schema = present.is_empty() || random.random();
            let fields = names().filter(|_| has_schema && random.random_bool(0.8)).collect();
            Operation::Create { name, fields, capacity: capacity(random) }
        }
        5..8 => Operation::Commit,
        8..12 => Operation::Checkpoint(format!("c{}", random.random_range(0..2))),
        12..16 if saved.is_some() => Operation::Restore(saved.unwrap().clone()),
        16..19 if world.undo.is_some() => Operation::Undo,
        19..22 => Operation::Compact,
        _ => {
            let number = *present.choose(random).unwrap();
            let change = std::iter::repeat_with(|| change(&world.tables[number], world, random));
            Operation::Change(number, change.flatten().next().unwrap())
        }
    }
}

fn change(model: &Plain, world: &World, random: &mut StdRng) -> Option<Change> {
    let (stream, rows) = (random.random_range(0..3), 0..model.rows.len());
    let name = names().choose(random).unwrap();
    let group = if random.random_ratio(1, 4) { name.split('/').next().unwrap() } else { name };
    Some(match random.random_range(0..100) {
        0..32 => Change::Write(stream, steps(model, stream, random)?),
        32..34 => Change::Cut(stream),
        34..46 => {
            let fields = model.fields.iter().filter(|own| own.1.is_mutable || *own.0 == name);
            let name = *fields.choose(random).filter(|_| !rows.is_empty())?.0;
            Change::Update(
                name,
                some(rows, random).into_iter().map(|at| (at, random.random())).collect(),
            )
        }
        46..52 => Change::Remove(some(rows, random)),
        52..55 => Change::RemoveEpisodes(some(model.live_episodes(), random)),
        55..60 => {
            let episode = model.live_episodes().choose(random).copied().filter(|_| random.random());
            Change::Describe(
                episode,
                [(format!("a{stream}"), random.random::<i64>().into())].into(),
            )
        }
        60..63 => Change::Resize(capacity(random)),
        63..66 => Change::Limit(*[None, Some(2), Some(50)].choose(random).unwrap()),
        66..79 => Change::Add { name, default: random.random(), is_mutable: random.random() },
        79..86 => Change::Drop(group),
        86..90 => Change::MakeMutable(group),
        90..97 => {
            let number = *world.present().choose(random).unwrap();
            let (source, takes_all) = (&world.tables[number], random.random_ratio(1, 5));
            let is_needed = |name: &Name| model.fields.get(name).map(|own| own.default.is_none());
            let is_chosen = |name: &Name| match is_needed(name) {
                Some(is_needed) => is_needed || random.random(),
                None => model.fields.is_empty() && random.random_bool(0.8),
            };
            let mut names = Vec::from_iter(source.fields.keys().copied());
            if !takes_all {
                names = names.into_iter().filter(is_chosen).collect();
            }
            let episodes = some(source.live_episodes(), random);
            let is_usable = !names.is_empty() && !episodes.is_empty() && rows.len() < 600;
            is_usable.then_some(Change::Copy { source: number, episodes, names })?
        }
        97..99 => Change::Rename(table_name(random)),
        _ => Change::Delete,
    })
}

fn steps(model: &Plain, stream: u32, random: &mut StdRng) -> Option<Vec<Row>> {
    let given = model.fields.iter().filter(|own| own.1.default.is_none() || random.random());
    let given = Vec::from_iter(given.map(|own| *own.0).chain(model.pairs().map(|pair| pair.1)));
    let len = *[1, 2, 9, 30, 250].choose(random).unwrap();
    let end_chance = *[0.0, 0.03, 0.3].choose(random).unwrap();
    let mut announced = model.open.get(&stream).map(|open| open.1.clone()).unwrap_or_default();
    let row = |_| {
        let mut tags: Tags = given.iter().map(|&name| (name, random.random())).collect();
        tags.append(&mut announced);
        let (terminated, priority) = (random.random_bool(end_chance), random.random_range(0..9));
        announced.extend(model.pairs().filter(|_| !terminated).map(|(n, next)| (n, tags[next])));
        Row { tags, terminated, priority: priority as f32, ..Row::default() }
    };
    (!given.is_empty() && model.rows.len() < 600).then(|| (0..len).map(row).collect())
}
