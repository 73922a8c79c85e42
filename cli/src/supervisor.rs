//! Running a command again in a child process, so that there is an answer even if a damaged file
//! makes it hang or abort. The child prints lines of JSON: its progress, then its outcome.

use std::error::Error;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Write};
use std::ops::ControlFlow;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::output::{Outcome, Report};
use crate::progress::{self, Bar};

pub const CHILD_FLAG: &str = "supervised";
const REPORT_INTERVAL: Duration = Duration::from_millis(50);
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(2);

pub enum Ending {
    Answered(Outcome),
    /// What became of the child instead.
    Silent(String),
}

/// `program` starts this command, and `words` are its arguments.
pub fn supervise(
    (program, words): (&[OsString], &[OsString]),
    patience: Duration,
    bar: &Bar,
) -> Result<Ending, Box<dyn Error>> {
    let (executable, leading) = program.split_first().ok_or("cannot find this program")?;
    let mut command = Command::new(executable);
    command.args(leading).arg(format!("--{CHILD_FLAG}")).args(words);
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut lines = BufReader::new(child.stdout.take().ok_or("the child has no output")?).lines();
    let (sender, messages) = mpsc::channel::<Value>();
    // Once nobody listens the pipe closes, which tells the child to clean up and stop.
    std::thread::Builder::new().spawn(move || {
        lines.try_for_each(|line| match serde_json::from_str(&line.ok()?) {
            Ok(message) => sender.send(message).ok(),
            Err(_) => Some(()),
        })
    })?;

    // Counted and not read from a clock, which would run on while the job is suspended.
    let (mut share, mut silence) = (0.0, Duration::ZERO);
    let fate = loop {
        match messages.recv_timeout(REPORT_INTERVAL) {
            _ if progress::unless_interrupted().is_break() => {
                drop(messages);
                return stop(child).and(Err("interrupted".into()));
            }
            Ok(Value::Number(number)) => {
                (share, silence) = (number.as_f64().unwrap_or(share), Duration::ZERO);
                bar.show(share);
            }
            Ok(outcome) => {
                child.wait()?;
                return Ok(Ending::Answered(decode(outcome)));
            }
            Err(RecvTimeoutError::Disconnected) => break format!("ended with {}", child.wait()?),
            Err(RecvTimeoutError::Timeout) if silence < patience => silence += REPORT_INTERVAL,
            Err(RecvTimeoutError::Timeout) => {
                // Not waited for: a process that is stuck in a read may never go.
                child.kill()?;
                break format!("made no progress for {} s, and was stopped", patience.as_secs());
            }
        }
    };
    Ok(Ending::Silent(format!("at {:.0}% it {fate}", 100.0 * share)))
}

/// Gives the child time to remove its draft, and then kills it.
fn stop(mut child: Child) -> Result<(), Box<dyn Error>> {
    let start = Instant::now();
    while child.try_wait()?.is_none() && start.elapsed() < TIME_TO_CLEAN_UP {
        std::thread::sleep(REPORT_INTERVAL);
    }
    Ok(child.kill()?)
}

/// The child's side. `work` gets a function to call with its progress.
pub fn answer(work: impl FnOnce(&mut dyn FnMut(f64) -> ControlFlow<()>) -> Outcome) -> u8 {
    let mut last = None::<Instant>;
    let mut report = |share: f64| {
        if last.is_none_or(|last| last.elapsed() >= REPORT_INTERVAL) {
            last = Some(Instant::now());
            if writeln!(io::stdout(), "{}", json!(share)).is_err() {
                return ControlFlow::Break(());
            }
        }
        progress::unless_interrupted()
    };
    let message =
        match progress::catch_interrupts().map_err(Into::into).and_then(|()| work(&mut report)) {
            Ok(Report { lines, json, failure }) => {
                json!({"lines": lines, "json": json, "failure": failure})
            }
            Err(error) => json!({"error": error.to_string()}),
        };
    writeln!(io::stdout(), "{message}").is_err().into()
}

fn decode(mut message: Value) -> Outcome {
    if let Some(error) = message["error"].as_str() {
        return Err(error.into());
    }
    Ok(Report {
        lines: serde_json::from_value(message["lines"].take())?,
        failure: serde_json::from_value(message["failure"].take())?,
        json: message["json"].take(),
    })
}
