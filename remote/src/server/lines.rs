//! Serving a line of replaydb's own client. It has a thread only while calls keep coming.

use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use engine::model::error;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::job::Answer;
use super::listener::{Access, for_tokio};
use super::{LONGEST_STALL, Shared};
use crate::line::Line;
use crate::message::{self, Contents, MAGIC, Payload, Receiver};
use crate::protocol::{Failure, Greeting, VERSION, from_json, to_json};
use crate::sheet::Sheet;

const SILENCE_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_GREETING: usize = 64 << 10;

/// A line that has been let in.
struct Caller {
    shared: Arc<Shared>,
    line: Line,
    client: u128,
    is_watch: bool,
    receiver: Receiver,
}

/// Returns when the line has ended.
pub(super) async fn serve(shared: Arc<Shared>, line: Line, access: Access) -> Option<()> {
    let admit = move || Caller::admit(shared, line, &access)?.answer_calls();
    let mut caller = spawn_blocking(admit).await.ok()?.ok()?;
    loop {
        let socket = for_tokio(caller.line.end().0.try_clone().ok()?).ok()?;
        while timeout(SILENCE_CHECK_INTERVAL, socket.readable()).await.is_err() {
            (!caller.shared.attendance.is_silent(caller.client)).then_some(())?;
        }
        drop(socket);
        caller.line.end().0.set_nonblocking(false).ok()?;
        caller = spawn_blocking(|| caller.answer_calls()).await.ok()?.ok()?;
    }
}

impl Caller {
    fn admit(shared: Arc<Shared>, mut line: Line, access: &Access) -> Result<Self, Failure> {
        let (patience, mut magic) = (|waited| check_stall(&shared, waited), [0; MAGIC.len()]);
        line.read(&mut magic, &patience)?;
        if magic != MAGIC {
            return Err(Failure::Unreachable("it is not a client".into()));
        }
        let greeting = Receiver::up_to(LONGEST_GREETING).receive(&mut line, &patience)?;
        line.write(&mut [IoSlice::new(&MAGIC)], &patience)?;
        let Greeting { client, is_watch, .. } = match greeting.and_then(|g| check(&g.0, access)) {
            Ok(greeting) => greeting,
            Err(refusal) => {
                return message::send(&mut line, Err(&refusal), &patience).and(Err(refusal));
            }
        };
        shared.attendance.begin_line(client, is_watch);
        let receiver = Receiver::up_to(shared.max_request_bytes);
        let mut caller = Self { shared, line, client, is_watch, receiver };
        let json = to_json(&caller.shared.launch)?;
        caller.send(Ok(Answer { json, sheet: None })).map(|()| caller)
    }

    /// Returns when none has come for a turn.
    fn answer_calls(mut self) -> Result<Self, Failure> {
        while self.line.has_input_soon()? {
            self.shared.check_running()?;
            let patience = |waited| check_stall(&self.shared, waited);
            let request = self.receiver.receive(&mut self.line, &patience)?;
            self.send(request.and_then(|request| self.answer(request)))?;
        }
        Ok(self)
    }

    fn answer(&self, (json, arrays): Contents) -> Result<Answer, Failure> {
        let (shared, end, client) = (self.shared.clone(), self.line.end().clone(), self.client);
        if json.is_empty() {
            shared.attendance.hear(client);
            return Ok(Answer { json, sheet: None });
        }
        let (call, sheet) = (from_json("the request", &json)?, arrays.into_sheet());
        let is_over = move || end.is_hung_up() || shared.attendance.is_silent(client);
        self.shared.carry_out(Some(client), (call, Sheet::join(vec![sheet])?), is_over)
    }

    fn send(&mut self, answer: Result<Answer, Failure>) -> Result<(), Failure> {
        let patience = |waited| check_stall(&self.shared, waited);
        let Answer { json, sheet } = match answer {
            Ok(answer) => answer,
            Err(failure) => return message::send(&mut self.line, Err(&failure), &patience),
        };
        let payload = sheet.as_ref().map(|(sheet, _)| Payload::of(sheet)).transpose()?;
        message::send(&mut self.line, Ok((&json, &payload.unwrap_or_default())), &patience)
    }
}

impl Drop for Caller {
    fn drop(&mut self) {
        self.shared.attendance.end_line(self.client, self.is_watch);
    }
}

fn check(json: &[u8], access: &Access) -> Result<Greeting, Failure> {
    let greeting: Greeting = from_json("the greeting", json)?;
    access.check(greeting.token.as_deref())?;
    if greeting.version != VERSION {
        return Err(error!(
            Unsupported,
            "it speaks protocol {VERSION}, not {}; run the same version of replaydb on both sides",
            greeting.version
        )
        .into());
    }
    Ok(greeting)
}

fn check_stall(shared: &Shared, waited: Duration) -> Result<(), Failure> {
    if waited >= LONGEST_STALL {
        return Err(Failure::Unreachable("the client has stalled".into()));
    }
    shared.check_running()
}
