//! The arguments of `Database.table` that say how frames are stored, how steps leave a table and how
//! fast they pass.

use pyo3::prelude::*;
use replaydb::{ImageFormat, RateLimiter, Remover};

use crate::arguments::{Object, choice, whole};
use crate::errors::{at, invalid};
use crate::keywords;
use crate::schema::entries;

pub fn remover(name: Option<&str>, alpha: Option<f64>) -> PyResult<Option<Remover>> {
    let choices = [
        ("fifo", Remover::Fifo),
        ("lifo", Remover::Lifo),
        ("min_heap", Remover::MinHeap),
        ("max_heap", Remover::MaxHeap),
        ("uniform", Remover::Uniform),
        ("prioritized", Remover::Prioritized { alpha: alpha.unwrap_or(1.0) }),
    ];
    if alpha.is_some() && name != Some("prioritized") {
        return Err(invalid(
            "remover_alpha has no effect without remover=\"prioritized\"; give that too, or leave it out",
        ));
    }
    name.map(|name| choice("remover", name, &choices)).transpose()
}

pub fn images(given: &Object<'_>) -> PyResult<Vec<(String, ImageFormat)>> {
    let format = |(name, format)| Ok((name, keywords::read("a format of images", format)?));
    entries("images", given)?.into_iter().map(format).collect()
}

/// One of the classes in `replaydb/_limiters.py`.
pub fn rate_limiter(given: &Object<'_>) -> PyResult<RateLimiter> {
    let classes = given.py().import("replaydb._limiters")?;
    let is = |class| given.is_instance(&classes.getattr(class)?);
    let count = |name| whole::<u64>(name, &given.getattr(name)?);
    let parse = || {
        if is("MinSize")? {
            return Ok(RateLimiter::min_size(count("min_size_to_sample")?));
        } else if is("Queue")? || is("Stack")? {
            return Ok(RateLimiter::queue(count("size")?));
        } else if !is("SampleToInsertRatio")? {
            return Err(invalid(format!(
                "it must be replaydb's MinSize, SampleToInsertRatio, Queue or Stack, not {given:?}"
            )));
        }
        let (ratio, size) =
            (given.getattr("samples_per_insert")?.extract()?, count("min_size_to_sample")?);
        let buffer = given.getattr("error_buffer")?;
        Ok(match buffer.extract::<[f64; 2]>() {
            Ok([least, most]) => RateLimiter::sample_to_insert_range(ratio, size, least, most),
            Err(_) => RateLimiter::sample_to_insert_ratio(ratio, size, buffer.extract()?),
        })
    };
    parse().map_err(|cause| at(given.py(), "rate_limiter", cause))
}
