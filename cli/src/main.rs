#[global_allocator]
static ALLOCATOR: replaydb::Allocator = replaydb::Allocator;

fn main() -> std::process::ExitCode {
    let program = Vec::from_iter(std::env::current_exe().map(Into::into));
    replaydb_cli::run(&program, &Vec::from_iter(std::env::args_os().skip(1))).into()
}
