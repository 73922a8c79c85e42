//! Alternating measurements, and their report.

use std::time::{Duration, Instant};

use crate::Outcome;

const ROUNDS: usize = 9;

pub type Contender<'a> = &'a mut dyn FnMut() -> Outcome<Duration>;

/// The mean time of `repeats` calls.
pub fn time<T>(repeats: u32, mut work: impl FnMut() -> Outcome<T>) -> Outcome<Duration> {
    let start = Instant::now();
    for _ in 0..repeats {
        std::hint::black_box(work()?);
    }
    Ok(start.elapsed() / repeats)
}

/// Runs the contenders in turn, once to warm up and then for each round. Returns their medians.
pub fn alternate<const N: usize>(mut contenders: [Contender<'_>; N]) -> Outcome<[Duration; N]> {
    let mut times = [const { Vec::new() }; N];
    for round in 0..=ROUNDS {
        for (contender, times) in contenders.iter_mut().zip(&mut times) {
            times.extend(Some(contender()?).filter(|_| round > 0));
        }
    }
    Ok(times.map(median))
}

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

#[derive(Clone, Copy)]
pub enum Target {
    None,
    AtMost(f64),
}

fn report(what: &str, compared: String, ratio: f64, target: Target) {
    let verdict = |is_met| if is_met { "met" } else { "MISSED" };
    let target = match target {
        Target::None => String::new(),
        Target::AtMost(limit) => format!("at most {limit:.3}: {}", verdict(ratio <= limit)),
    };
    println!("  {what:52} {compared:>24} = {ratio:7.3}  {target}");
}

pub fn report_times(what: &str, [a, b]: [Duration; 2], target: Target) {
    report(what, format!("{a:.1?} / {b:.1?}"), a.div_duration_f64(b), target);
}

pub fn report_bytes(what: &str, [a, b]: [u64; 2], target: Target) {
    let mebibytes = |bytes| bytes as f64 / f64::from(1 << 20);
    let compared = format!("{:.1} / {:.1} MiB", mebibytes(a), mebibytes(b));
    report(what, compared, a as f64 / b as f64, target);
}

pub fn ensure(holds: bool, what: &str) -> Outcome {
    if holds { Ok(()) } else { Err(format!("wrong result: {what}").into()) }
}
