/// As in the Python module, so that the command's memory is the same from either.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    let program = Vec::from_iter(std::env::current_exe().map(Into::into));
    replaydb_cli::run(&program, &Vec::from_iter(std::env::args_os().skip(1))).into()
}
