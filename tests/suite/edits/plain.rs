//! A database as lists of rows, in which each row has all its values.

use std::collections::BTreeMap;

use replaydb::{Attributes, EndReason};

use super::contents::{Name, next_name};

pub type Tags = BTreeMap<Name, u64>;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct FieldModel {
    pub has_next: bool,
    pub is_mutable: bool,
    pub default: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    /// Repacks make ids jump, so the model learns each when it first sees it.
    pub id: Option<u64>,
    pub episode: usize,
    pub position: u64,
    pub tags: Tags,
    pub priority: f32,
    pub terminated: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Episode {
    pub id: Option<u64>,
    pub end: Option<EndReason>,
    /// The position after its last step, live or not.
    pub written: u64,
    pub attributes: Attributes,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plain {
    /// `None` once it is deleted.
    pub name: Option<String>,
    pub capacity: Option<u64>,
    pub min_size: Option<u64>,
    pub attributes: Attributes,
    pub fields: BTreeMap<Name, FieldModel>,
    pub rows: Vec<Row>,
    pub episodes: Vec<Episode>,
    /// Each stream's open episode, and the values that its next step must have.
    pub open: BTreeMap<u32, (usize, Tags)>,
}

impl Plain {
    /// Each field with the name of its next values.
    pub fn pairs(&self) -> impl Iterator<Item = (Name, Name)> {
        let paired = self.fields.iter().filter(|field| field.1.has_next);
        paired.map(|(&name, _)| (name, next_name(name).unwrap()))
    }

    pub fn arrays(&self) -> impl Iterator<Item = Name> {
        self.fields.keys().copied().chain(self.pairs().map(|pair| pair.1))
    }

    /// Those that have a live step.
    pub fn live_episodes(&self) -> Vec<usize> {
        let mut all = Vec::from_iter(self.rows.iter().map(|row| row.episode));
        all.sort_unstable();
        all.dedup();
        all
    }

    fn push(&mut self, mut row: Row) {
        for (name, field) in &self.fields {
            row.tags.entry(name).or_insert_with(|| field.default.unwrap());
        }
        self.episodes[row.episode].written = row.position + 1;
        self.rows.push(row);
    }

    pub fn write(&mut self, stream: u32, rows: &[Row]) {
        for row in rows {
            let episode = self.open.remove(&stream).map_or(self.episodes.len(), |open| open.0);
            self.episodes.extend((episode == self.episodes.len()).then(Episode::default));
            self.push(Row { episode, position: self.episodes[episode].written, ..row.clone() });
            if row.terminated {
                self.episodes[episode].end = Some(EndReason::Terminated);
            } else {
                let announced = self.pairs().map(|(name, next)| (name, row.tags[next])).collect();
                self.open.insert(stream, (episode, announced));
            }
        }
        self.evict();
    }

    pub fn cut(&mut self, stream: u32) {
        if let Some((episode, _)) = self.open.remove(&stream) {
            self.episodes[episode].end = Some(EndReason::Cut);
        }
    }

    pub fn evict(&mut self) {
        let capacity = self.capacity.map_or(usize::MAX, |capacity| capacity as usize);
        self.rows.drain(..self.rows.len().saturating_sub(capacity));
    }

    pub fn drop_field(&mut self, name: Name) {
        self.fields.remove(name);
        let of_rows = self.rows.iter_mut().map(|row| &mut row.tags);
        for tags in of_rows.chain(self.open.values_mut().map(|open| &mut open.1)) {
            tags.retain(|own, _| *own != name && Some(*own) != next_name(name));
        }
    }

    /// Whether it can take these fields of `source`.
    pub fn fits(&self, source: &Self, names: &[Name]) -> bool {
        let is_alike = |name: &Name| {
            self.fields.get(name).is_some_and(|own| own.has_next == source.fields[name].has_next)
        };
        let is_given =
            |(name, own): (&Name, &FieldModel)| own.default.is_some() || names.contains(name);
        self.fields.is_empty() || (names.iter().all(is_alike) && self.fields.iter().all(is_given))
    }

    pub fn copy(&mut self, source: &Self, episodes: &[usize], names: &[Name]) {
        if self.fields.is_empty() {
            let plain =
                |name| FieldModel { has_next: source.fields[name].has_next, ..Default::default() };
            self.fields = names.iter().map(|&name| (name, plain(name))).collect();
        }
        for (name, value) in source.attributes.iter().filter(|_| self.rows.is_empty()) {
            self.attributes.entry(name.clone()).or_insert(value.clone());
        }
        let is_copied =
            |own: &Name| names.iter().any(|name| own == name || Some(*own) == next_name(name));
        for &number in episodes {
            let theirs = &source.episodes[number];
            let rows = Vec::from_iter(source.rows.iter().filter(|row| row.episode == number));
            for part in rows.chunk_by(|a, b| a.position + 1 == b.position) {
                let has_the_end = part[part.len() - 1].position + 1 == theirs.written;
                let end = theirs.end.filter(|_| has_the_end).or(Some(EndReason::Cut));
                self.episodes.push(Episode { id: None, end, ..theirs.clone() });
                for &row in part {
                    let mut row = Row { id: None, episode: self.episodes.len() - 1, ..row.clone() };
                    row.tags.retain(|name, _| is_copied(name));
                    self.push(row);
                }
            }
        }
        self.evict();
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct World {
    /// By number, with the deleted ones.
    pub tables: Vec<Plain>,
    pub checkpoints: BTreeMap<String, Vec<Plain>>,
    /// With their numbers. `None` also if the model cannot tell what an undo would bring.
    pub undo: Option<Vec<(usize, Plain)>>,
    pub may_have_undo: bool,
}

impl World {
    pub fn present(&self) -> Vec<usize> {
        (0..self.tables.len()).filter(|&number| self.tables[number].name.is_some()).collect()
    }

    pub fn has(&self, name: &str) -> bool {
        self.tables.iter().any(|table| table.name.as_deref() == Some(name))
    }

    /// Returns what that has displaced.
    pub fn rewind(&mut self, mut to: Vec<(usize, Plain)>) -> Vec<(usize, Plain)> {
        for (number, now) in self.tables.iter().enumerate() {
            let is_rewound = to.iter().any(|then| then.0 == number);
            let is_wanted =
                |name: &String| to.iter().any(|then| then.1.name.as_ref() == Some(name));
            if let Some(name) = now.name.as_ref().filter(|name| !is_rewound && is_wanted(name)) {
                let mut names = (2..).map(|suffix| format!("{name}-{suffix}"));
                let name = names.find(|name| !self.has(name) && !is_wanted(name));
                to.push((number, Plain { name, ..now.clone() }));
            }
        }
        to.iter_mut().for_each(|(number, then)| std::mem::swap(&mut self.tables[*number], then));
        to
    }
}
