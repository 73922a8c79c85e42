use std::ops::ControlFlow;

use replaydb::{Database, Export, Steps};

#[test]
fn a_writer_may_change_its_table_while_it_exports_it() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name| folder.path().join(name);
    let db = Database::options().cache_bytes(0).commit_interval(None).open(path("db")).unwrap();
    let (table, values) = (db.table("steps").unwrap(), Vec::from_iter(0..100_000i64));
    table.extend(&Steps::new().with("observation", &values[..])).unwrap();
    table.export(Export::new(path("calm.npz"))).unwrap();

    let mut shares = Vec::new();
    let clear = |share| {
        shares.push(share);
        table.clear().and_then(|()| db.commit()).unwrap();
        ControlFlow::Continue(())
    };
    table.export(Export::new(path("busy.npz")).on_progress(clear)).unwrap();
    assert!(std::fs::read(path("busy.npz")).unwrap() == std::fs::read(path("calm.npz")).unwrap());
    assert!(shares.is_sorted() && shares[0] < 0.01 && shares[shares.len() - 1] > 0.99);
}
