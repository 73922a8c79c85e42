//! An episode that is still open outlives the steps that it had when it was edited.

use replaydb::{Attributes, CompactOptions, Step};

use crate::support::*;

#[test]
fn an_open_episode_keeps_its_attributes_when_its_steps_so_far_have_gone() {
    // With many short episodes beside it, the log loses its front.
    for (others, compacts) in [(10, false), (10, true), (5000, false), (5000, true)] {
        let scratch = Scratch::new();
        let db = scratch.open();
        let (table, attributes) = (ring(&db, 5), Attributes::from([("task".into(), 7.into())]));
        table.add(&Step::new().with("x", 0)).unwrap();
        table.set_attributes(Some(0), &attributes).unwrap();
        for _ in 0..others {
            table.add(&Step::new().with("x", 1).with("terminated", true).stream(1)).unwrap();
        }
        if compacts {
            db.compact(CompactOptions::new()).unwrap();
        }
        table.add(&Step::new().with("x", 2)).unwrap();
        db.close().unwrap();
        let first = ring(&scratch.open(), 5).episodes().unwrap().remove(0);
        assert_eq!((first.id, first.attributes), (0, attributes), "{others}, {compacts}");
    }
}
