//! Other ways into the same steps: a sampler of chosen episodes, and a run that attaches them.

use rand::RngExt;
use replaydb::{RestoreOptions, SamplerOptions};

use super::expect::{Kind, assert_same_contents};
use super::{Run, random_kind};

impl Run {
    pub(super) fn choose_episodes(&mut self) {
        let only =
            (0..self.model.episodes.len()).filter(|_| self.random.random_bool(0.7)).collect();
        let kind = Kind { only: Some(only), ..random_kind(&mut self.random) };
        let sampler = self.table().sampler(kind.configure(SamplerOptions::new().seed(0))).unwrap();
        self.open.as_mut().unwrap().chosen = Some((kind, sampler));
    }

    pub(super) fn attach(&mut self) {
        if self.model.live().is_empty() {
            return;
        }
        let (path, mut model) = (self.scratch.file("run.replay"), self.model.clone());
        model.cut_all();
        let start = |run: &Self| {
            let db = run.options.open(&path).unwrap();
            let table = db.attach(run.scratch.path(), "t", "attached").unwrap();
            let samplers = run.samplers(&table, |n| SamplerOptions::named(n.to_string()));
            (db, table, samplers)
        };
        let (db, table, samplers) = start(self);
        self.checked_batches(&samplers, &model);
        for step in model.live().into_iter().step_by(3) {
            let priority = self.priority();
            model.update(step, priority);
            assert_eq!(table.update_priorities(&[step as u64], &[priority]).unwrap(), 1);
        }
        db.checkpoint("own", b"").unwrap();
        let batches = self.checked_batches(&samplers, &model);
        table.update_priorities(&[0, 1, 2], &[9.0; 3]).unwrap();
        db.close().unwrap();
        if self.random.random() {
            self.open.take().unwrap().db.close().unwrap();
            self.reopen(false);
        }

        let (db, table, samplers) = start(self);
        // Attaching has committed the source.
        self.committed = self.model.clone();
        db.restore_with(&RestoreOptions::newest()).unwrap();
        assert_same_contents(&table, &model);
        assert!(self.checked_batches(&samplers, &model) == batches);
        db.close().unwrap();
        std::fs::remove_file(path).unwrap();
    }
}
