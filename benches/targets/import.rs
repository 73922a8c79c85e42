//! A durable import of a million vector steps from gzip HDF5.

use std::path::Path;

use replaydb::{Database, Import, SamplerOptions};
use rust_hdf5::{H5File, H5Type};

use crate::Outcome;
use crate::measure::{Target, alternate, ensure, report_bytes, report_times, time};
use crate::vectors::{self, Columns, STEPS, STORED_STEP_BYTES};

/// Writes D4RL's layout, in the chunks that h5py chooses for a million rows.
pub fn write_hdf5(path: &Path, columns: &Columns) -> Outcome {
    fn put<T: H5Type>(
        file: &H5File,
        name: &str,
        values: &[T],
        rows: u64,
        chunk: &[u64],
    ) -> Outcome {
        let shape = &[rows, values.len() as u64 / rows][..chunk.len()];
        let dataset = file.new_dataset::<T>().shape(shape).chunk(chunk).deflate(4).create(name)?;
        Ok(dataset.write_raw(values)?)
    }
    let (file, rows) = (H5File::create(path)?, columns.rewards.len() as u64);
    put(&file, "observations", columns.observations.as_flattened(), rows, &[15_625, 1])?;
    put(&file, "next_observations", columns.next_observations.as_flattened(), rows, &[15_625, 1])?;
    put(&file, "actions", columns.actions.as_flattened(), rows, &[15_625, 1])?;
    put(&file, "rewards", &columns.rewards, rows, &[7813])?;
    put::<u8>(&file, "terminals", bytemuck::cast_slice(&columns.terminated), rows, &[15_625])?;
    put::<u8>(&file, "timeouts", bytemuck::cast_slice(&columns.truncated), rows, &[15_625])?;
    Ok(file.close()?)
}

pub fn run(folder: &Path) -> Outcome {
    let (source, path) = (folder.join("vectors.hdf5"), folder.join("db"));
    write_hdf5(&source, &Columns::generate(0..STEPS))?;
    let import = |threads| {
        std::fs::write(&path, [])?;
        time(1, || {
            let db = Database::options().threads(threads).open(&path)?;
            ensure(
                db.import("default", Import::new([&source]))?.steps() == STEPS,
                "the step count",
            )?;
            Ok(db.close()?)
        })
    };
    let only_read = || {
        let file = H5File::open(&source)?;
        let read = |name: String| Ok(file.dataset(&name)?.read_raw_bytes()?);
        file.dataset_names()?.into_iter().map(read).collect::<Outcome<Vec<_>>>()
    };
    let [one, two, read] =
        alternate([&mut || import(1), &mut || import(2), &mut || time(1, only_read)])?;
    let db = Database::open(&path)?;
    vectors::check(&db.table("default")?.sampler(SamplerOptions::new())?.sample(10_000)?)?;
    report_times("import on 1 thread / on 2", [one, two], Target::AtLeast(1.6));
    report_times("import on 2 threads / only reading it on 1", [two, read], Target::None);
    report_bytes(
        "disk / payload",
        [db.disk_bytes()?, STEPS * STORED_STEP_BYTES],
        Target::AtMost(1.15),
    );
    Ok(())
}
