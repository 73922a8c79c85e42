//! Random edits that leave no gap among the steps, to the table and to the model.

use rand::RngExt;
use rand::seq::IndexedRandom;

use super::Run;

impl Run {
    pub(super) fn resize(&mut self) {
        let (before, capacity) = (self.model.live().len(), self.model.capacity);
        self.model.resize(self.random.random_range(capacity.div_ceil(3)..=2 * capacity));
        let evicted = self.table().resize(Some(self.model.capacity as u64)).unwrap();
        assert_eq!(evicted as usize, before - self.model.live().len());
        self.committed = self.model.clone();
    }

    pub(super) fn relabel(&mut self) {
        let Some(&step) = self.model.live().choose(&mut self.random) else { return };
        let (episode, label) = (self.model.steps[step].episode, self.random.random::<i64>());
        let attributes = [("label".into(), label.into())].into();
        self.table().set_attributes(Some(episode as u64), &attributes).unwrap();
        self.model.episodes[episode].label = Some(label);
        self.committed = self.model.clone();
    }
}
