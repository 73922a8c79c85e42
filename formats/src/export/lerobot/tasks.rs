//! The list of tasks, and those of each episode.

use std::collections::{BTreeMap, HashMap};

use engine::model::{Attribute, DType, Field, Result};

use super::features::TASK;
use crate::export::exported::Exported;
use crate::export::layout::OutputColumn;
use crate::values::numbers;

const MOST_KEPT_INDEXES: f64 = 1e6;

pub(super) struct Tasks {
    /// By index.
    pub texts: Vec<String>,
    pub indexes: HashMap<Vec<u8>, i64>,
    pub of_episodes: Vec<Vec<String>>,
    /// Without it, an episode's attribute is the task of all its steps.
    pub field: Option<Field>,
}

impl Tasks {
    /// Stored indexes are kept if each stands for one text, which merged datasets' do not.
    pub fn of(table: &mut Exported<'_>) -> Result<Self> {
        let find = |is_it: &dyn Fn(&&Field) -> bool| table.stored.iter().find(is_it).cloned();
        let field = find(&|field| field.name == TASK && field.dtype == DType::Text);
        let index = find(&|field| field.name == "task_index" && field.is_one_number());
        let mut of_episodes = vec![Vec::<String>::new(); table.episodes.len()];
        let mut stored = index.as_ref().and(field.as_ref()).map(|_| BTreeMap::new());
        if field.is_some() {
            let columns =
                field.iter().chain(&index).map(|f| OutputColumn::of_field(f, String::new()));
            table.scan(&Vec::from_iter(columns), 0.0, |_, arrays, pieces| {
                let indexes = Vec::from_iter(arrays.get(1).into_iter().flat_map(numbers));
                for (piece, row) in
                    pieces.iter().flat_map(|p| p.rows.clone().map(move |row| (p, row)))
                {
                    let (text, own) = (
                        String::from_utf8_lossy(arrays[0].row(row)),
                        &mut of_episodes[piece.number],
                    );
                    if !own.iter().rev().any(|known| *known == text) {
                        own.push(text.to_string());
                    }
                    stored.take_if(|texts| {
                        !(0.0..MOST_KEPT_INDEXES).contains(&indexes[row])
                            || *texts
                                .entry(indexes[row] as usize)
                                .or_insert_with(|| text.to_string())
                                != text
                    });
                }
                Ok(())
            })?;
        } else {
            for (episode, own) in table.episodes.iter().zip(&mut of_episodes) {
                own.push(match table.attributes(episode)?.remove(TASK) {
                    Some(Attribute::Text(text)) => text,
                    _ => String::new(),
                });
            }
        }
        let mut tasks =
            Self { texts: Vec::new(), indexes: HashMap::new(), of_episodes: Vec::new(), field };
        for (index, text) in stored.into_iter().flatten() {
            (tasks.texts.len()..index).for_each(|unused| tasks.add(&format!("(unused {unused})")));
            tasks.add(&text);
        }
        of_episodes.iter().flatten().for_each(|text| tasks.add(text));
        Ok(Self { of_episodes, ..tasks })
    }

    fn add(&mut self, text: &str) {
        if !self.indexes.contains_key(text.as_bytes()) {
            self.indexes.insert(text.into(), self.texts.len() as i64);
            self.texts.push(text.into());
        }
    }
}
