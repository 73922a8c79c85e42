fn main() -> std::process::ExitCode {
    replaydb_cli::run(std::env::args_os()).into()
}
