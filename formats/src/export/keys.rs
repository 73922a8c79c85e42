//! Paths for arrays in a container where a path cannot be both an array and a group.

use std::collections::BTreeSet;

use engine::model::schema::is_within;

#[derive(Default)]
pub(super) struct Keys {
    arrays: BTreeSet<String>,
    groups: BTreeSet<String>,
}

impl Keys {
    /// Keeps later arrays from this path, and from those under it.
    pub fn reserve(&mut self, key: &str) {
        self.arrays.insert(key.into());
    }

    /// `wanted`, with `_` after any part that is taken or that would not be read as a name.
    pub fn claim(&mut self, wanted: &str) -> String {
        let (mut key, mut parts) = (String::new(), wanted.split('/').peekable());
        while let Some(part) = parts.next() {
            key += &part.replace('\0', "_");
            if matches!(part, "" | "." | "..") {
                key.push('_');
            }
            let is_group = parts.peek().is_some();
            while self.arrays.contains(&key) || (!is_group && self.groups.contains(&key)) {
                key.push('_');
            }
            if is_group {
                self.groups.insert(key.clone());
                key.push('/');
            }
        }
        self.reserve(&key);
        key
    }
}

/// `name` with the group `from` replaced by `to`, if it is `from` or lies under it.
pub(super) fn regroup(name: &str, from: &str, to: &str) -> Option<String> {
    is_within(name, from).then(|| name.replacen(from, to, 1))
}
