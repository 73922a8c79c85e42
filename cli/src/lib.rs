//! The `replaydb` command: parse, call the library, print.

mod arguments;
mod backup;
mod checkpoint;
mod import;
mod info;
mod output;
mod progress;
mod sample;

use std::ffi::OsString;
use std::io::{self, Write};

use arguments::{Arguments, Command};
use clap::Parser;

/// Runs a command line, whose first word is the program's name, and returns the exit status.
///
/// It takes over the process: it may handle signals, and exits on wrong usage.
pub fn run(words: impl IntoIterator<Item = OsString>) -> u8 {
    let Arguments { command, json } = Arguments::parse_from(words);
    let report = match command {
        Command::Import(arguments) => import::run(&arguments),
        Command::Backup(arguments) => backup::run(&arguments),
        Command::Info(arguments) => info::run(&arguments),
        Command::Sample(arguments) => sample::run(&arguments),
        Command::Checkpoint(arguments) => checkpoint::run(&arguments),
    };
    let printed = match report {
        Ok(report) if json => writeln!(io::stdout(), "{:#}", report.json),
        Ok(report) => report.lines.iter().try_for_each(|line| output::line(io::stdout(), line)),
        Err(error) => return fail(&*error),
    };
    match printed {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => fail(&error),
        _ => 0,
    }
}

fn fail(error: &dyn std::error::Error) -> u8 {
    output::notice(&format!("error: {error}"));
    1
}
