//! The `replaydb` command: parse, call the library, print.

mod arguments;
mod backup;
mod checkpoint;
mod compact;
mod edit;
mod episodes;
mod export;
mod import;
mod info;
mod output;
mod progress;
mod recovery;
mod report;
mod sample;
mod serve;
mod supervisor;

use std::ffi::OsString;
use std::io;

use arguments::{Arguments, Command, Salvage};
use clap::Parser;
pub use import::ImportBar;
use output::Outcome;
use recovery::Recovery;
use replaydb::visible::escaped;

/// Runs the command with the arguments `words`, and returns the exit status. `program` is the
/// command line that would start it again.
///
/// It takes over the process: it may handle signals, and exits on wrong usage.
pub fn run(program: &[OsString], words: &[OsString]) -> u8 {
    let Arguments { command, json, is_child } = parse(words);
    let recover = |recovery: Recovery<'_>| match is_child {
        true => supervisor::answer(|report| recovery.run(report)),
        false => print(recovery.run_supervised((program, words)), json),
    };
    let outcome = match &command {
        Command::Import(arguments) => import::run(arguments),
        Command::Export(arguments) => export::run(arguments),
        Command::Backup(arguments) => backup::run(arguments),
        Command::Info(arguments) => info::run(arguments),
        Command::Report(arguments) => report::run(arguments),
        Command::Sample(arguments) => sample::run(arguments),
        Command::Episodes(arguments) => episodes::run(arguments),
        Command::Remove(arguments) => edit::remove(arguments),
        Command::Resize(arguments) => edit::resize(arguments),
        Command::Checkpoint(arguments) => checkpoint::run(arguments),
        Command::Compact(arguments) => compact::run(arguments),
        Command::Serve(arguments) => {
            return serve::run(arguments, json).map_or_else(|error| fail(&error), |()| 0);
        }
        Command::Verify(arguments) => return recover(Recovery { arguments, out: None }),
        Command::Salvage(Salvage { verify, out }) => {
            return recover(Recovery { arguments: verify, out: Some(out) });
        }
    };
    print(outcome, json)
}

fn parse(words: &[OsString]) -> Arguments {
    let name = || std::iter::once(OsString::from("replaydb"));
    Arguments::try_parse_from(name().chain(words.iter().cloned())).unwrap_or_else(|error| {
        // The message repeats the word at fault, which may be the name of someone else's file.
        let shown = words.iter().map(|word| escaped(&word.to_string_lossy()).into());
        Arguments::try_parse_from(name().chain(shown)).err().unwrap_or(error).exit()
    })
}

fn print(outcome: Outcome, as_json: bool) -> u8 {
    let report = match outcome {
        Ok(report) => report,
        Err(error) => return fail(&error),
    };
    let printed = match as_json {
        true => output::document(io::stdout(), &report.json),
        false => report.lines.iter().try_for_each(|line| output::line(io::stdout(), line)),
    };
    match (printed, report.failure) {
        (Err(error), _) if error.kind() != io::ErrorKind::BrokenPipe => fail(&error),
        (_, Some(failure)) => fail(&failure),
        _ => 0,
    }
}

fn fail(error: &dyn std::fmt::Display) -> u8 {
    output::notice(&format!("error: {error}"));
    1
}
