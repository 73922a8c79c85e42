use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use replaydb::Database;
use replaydb::remote::{DEFAULT_ADDRESS, ServeOptions, Server};
use serde_json::json;

use crate::output;
use crate::progress;

const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Args)]
pub struct Arguments {
    /// The database, which is created if need be
    db: PathBuf,
    /// HOST:PORT or unix:PATH; port 0 takes a free one
    #[arg(long, value_name = "ADDRESS", default_value = DEFAULT_ADDRESS)]
    listen: String,
    /// What every client must present; without it, only this user on this machine is served. Other
    /// users can read arguments, so prefer the variable
    #[arg(long, env = "REPLAYDB_TOKEN", hide_env_values = true)]
    token: Option<String>,
    /// Serve TLS with this chain of certificates, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// The most memory to spend on decoded steps [default: 2 GiB]
    #[arg(long, value_name = "BYTES")]
    cache_bytes: Option<usize>,
    /// How often to commit without being asked [default: 1]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    commit_interval: Option<Duration>,
    /// The largest request [default: 128 MiB]
    #[arg(long, value_name = "BYTES")]
    max_request_bytes: Option<usize>,
    /// The most for all large replies on their way [default: 512 MiB]
    #[arg(long, value_name = "BYTES")]
    max_reply_bytes: Option<usize>,
    /// The most memory to share with clients on this machine [default: 256 MiB]
    #[arg(long, value_name = "BYTES")]
    max_shared_bytes: Option<usize>,
    /// How long a client may be gone before its open episodes are cut [default: 3]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    grace: Option<Duration>,
}

fn seconds(text: &str) -> Result<Duration, Box<dyn std::error::Error + Send + Sync>> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

/// Prints its address once it listens, and returns at SIGTERM or Ctrl-C.
pub fn run(given: &Arguments, as_json: bool) -> Result<(), Box<dyn std::error::Error>> {
    let mut open = given.cache_bytes.into_iter().fold(Database::options(), |o, b| o.cache_bytes(b));
    if given.commit_interval.is_some() {
        open = open.commit_interval(given.commit_interval);
    }
    let mut options =
        ServeOptions::new().listen(&given.listen).lerobot_meta(replaydb::lerobot_meta);
    options = given.token.iter().fold(options, ServeOptions::token);
    options = given.max_request_bytes.into_iter().fold(options, ServeOptions::max_request_bytes);
    options = given.max_reply_bytes.into_iter().fold(options, ServeOptions::max_reply_bytes);
    options = given.max_shared_bytes.into_iter().fold(options, ServeOptions::max_shared_bytes);
    options = given.grace.into_iter().fold(options, ServeOptions::grace);
    if let (Some(certificate), Some(key)) = (&given.tls_cert, &given.tls_key) {
        options = options.tls(certificate, key);
    }

    progress::catch_interrupts()?;
    let server = Server::start(&given.db, open, options)?;
    // It goes on serving even if nobody reads this.
    let _ = match as_json {
        true => writeln!(io::stdout(), "{}", json!({"address": server.address()})),
        false => output::line(
            io::stdout(),
            &format!("serving {} on {}", given.db.display(), server.address()),
        ),
    };
    while progress::unless_interrupted().is_continue() {
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(server.stop()?)
}
