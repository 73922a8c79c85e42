//! The `replaydb` command: parse, call the library, print.

mod arguments;
mod checkpoint;
mod import;
mod info;
mod output;
mod sample;

use std::io::{self, Write};
use std::process::ExitCode;

use arguments::{Arguments, Command};
use clap::Parser;

fn main() -> ExitCode {
    let Arguments { command, json } = Arguments::parse();
    let report = match command {
        Command::Import(arguments) => import::run(&arguments),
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
        _ => ExitCode::SUCCESS,
    }
}

fn fail(error: &dyn std::error::Error) -> ExitCode {
    output::notice(&format!("error: {error}"));
    ExitCode::FAILURE
}
