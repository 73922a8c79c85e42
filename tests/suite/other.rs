//! A test starts this binary again to play another process. If it is for another processor,
//! `REPLAYDB_EMULATOR` has the command that runs it.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::Duration;

pub struct Other(Child, Receiver<String>);

impl Other {
    /// Runs the calling test in another process, where [`role`] gives it `path`.
    pub fn start(path: &Path) -> Self {
        Self::start_after(":", path)
    }

    pub fn start_after(shell_commands: &str, path: &Path) -> Self {
        let test = std::thread::current().name().unwrap().to_owned();
        let mut child = Command::new("sh")
            .args(["-c", &format!("{shell_commands}; exec $REPLAYDB_EMULATOR \"$0\" \"$@\"")])
            .arg(std::env::current_exe().unwrap())
            .args([&test, "--exact", "--nocapture", "--include-ignored"])
            .env("REPLAYDB_TEST_PATH", path)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let (sender, receiver) = mpsc::channel();
        std::thread::spawn(move || lines.map_while(Result::ok).try_for_each(|l| sender.send(l)));
        Self(child, receiver)
    }

    /// Returns the rest of the first line that has `marker`.
    pub fn wait_for(&mut self, marker: &str) -> String {
        self.wait_within(marker, Duration::MAX).unwrap()
    }

    /// As [`Self::wait_for`], or else how the process has ended. If it is silent, it is killed.
    pub fn wait_within(&mut self, marker: &str, patience: Duration) -> Result<String, ExitStatus> {
        loop {
            match self.1.recv_timeout(patience) {
                Ok(line) => match line.split_once(marker) {
                    Some((_, rest)) => return Ok(rest.into()),
                    None => continue,
                },
                Err(mpsc::RecvTimeoutError::Timeout) => self.0.kill().unwrap(),
                Err(mpsc::RecvTimeoutError::Disconnected) => {}
            }
            return Err(self.0.wait().unwrap());
        }
    }

    /// As [`Self::wait_for`], for a line that has not been printed yet.
    pub fn wait_for_new(&mut self, marker: &str) -> String {
        self.1.try_iter().for_each(drop);
        self.wait_for(marker)
    }

    pub fn suspend(&self) {
        signal("STOP", self.0.id());
    }

    pub fn resume(&self) {
        signal("CONT", self.0.id());
    }

    pub fn tell(&mut self, line: &str) {
        writeln!(self.0.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    /// Returns the lines that have not been read yet.
    pub fn kill(mut self) -> Vec<String> {
        self.0.kill().unwrap();
        self.1.iter().collect()
    }
}

/// Dropping it is `kill -9`.
impl Drop for Other {
    fn drop(&mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}

/// The path to work on, if this is the other process.
pub fn role() -> Option<std::path::PathBuf> {
    std::env::var_os("REPLAYDB_TEST_PATH").map(Into::into)
}

/// Returns only if the test has died without killing this process.
pub fn wait_to_be_killed() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
}

pub fn suspend_this_process() {
    signal("STOP", std::process::id());
}

fn signal(name: &str, process: u32) {
    let command = format!("kill -{name} {process}");
    assert!(Command::new("sh").args(["-c", &command]).status().unwrap().success());
}
