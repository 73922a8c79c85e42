//! Flight's methods. Each is another way to send the same calls, and to take their answers.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arrow_flight::flight_service_server::FlightService;
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use engine::model::interrupt::with_interrupts;
use engine::model::{Result, error};
use futures::stream::{self, BoxStream, StreamExt};
use tokio::task::JoinError;
use tonic::metadata::MetadataMap;
use tonic::{Request, Response, Status, Streaming};

use super::Shared;
use super::job::{Answer, Job};
use crate::ipc::{IpcDecoder, encode_rows, encode_schema};
use crate::protocol::{CLIENT_HEADER, Call, Failure, LAUNCH_HEADER, from_json};
use crate::sheet::Sheet;

/// Small enough to stay in the processor's cache while gRPC copies it.
const PIECE_BYTES: usize = 256 << 10;
/// A reply of which the client takes nothing for this long is dropped, to make room for others.
const LONGEST_STALL: Duration = Duration::from_secs(15);
/// What a message counts as beside its bytes, so that empty ones cannot come without end.
const BYTES_PER_MESSAGE: usize = 256;
const ACTIONS: [(&str, &str); 4] = [
    ("tables", "Lists the tables, with their sizes and fields"),
    ("metrics", "Gives counts, rates, cache hits and waits"),
    ("commit", "Makes all writes so far durable"),
    ("checkpoints", "Lists the checkpoints"),
];

type Replies<T> = BoxStream<'static, Result<T, Status>>;
type Answered<T> = Result<Response<T>, Status>;

pub(super) struct Flight(pub Arc<Shared>);

/// A call, from its headers until the client has its answer or has gone.
struct Visit {
    shared: Arc<Shared>,
    client: Option<u128>,
    launch: Option<u128>,
    is_over: Arc<AtomicBool>,
}

impl Visit {
    fn new(shared: &Arc<Shared>, headers: &MetadataMap) -> Self {
        let number = |name| u128::from_str_radix(headers.get(name)?.to_str().ok()?, 16).ok();
        let (client, launch) = (number(CLIENT_HEADER), number(LAUNCH_HEADER));
        client.into_iter().for_each(|client| shared.attendance.begin_call(client));
        Self { shared: shared.clone(), client, launch, is_over: Arc::default() }
    }

    /// Reads a request whose first message has the call as its descriptor's command.
    async fn receive(
        &self,
        mut messages: Streaming<FlightData>,
    ) -> Result<(Call, IpcDecoder), Status> {
        let (mut call, mut decoder, mut bytes) = (None, IpcDecoder::default(), 0);
        while let Some(data) = messages.message().await? {
            bytes += BYTES_PER_MESSAGE + data.data_header.len() + data.data_body.len();
            if bytes > self.shared.max_request_bytes {
                let limit = self.shared.max_request_bytes;
                return Err(Status::out_of_range(format!(
                    "a request may have at most {limit} bytes"
                )));
            }
            if let (None, Some(descriptor)) = (&call, &data.flight_descriptor) {
                call = Some(parse(&descriptor.cmd)?);
            }
            decoder.push(&data).map_err(Failure::from)?;
        }
        Ok((
            call.ok_or_else(|| Status::invalid_argument("the request has no descriptor"))?,
            decoder,
        ))
    }

    async fn run(&self, call: Call, decoder: IpcDecoder) -> Result<Answer, Status> {
        let is_greeting = matches!(call, Call::Hello | Call::Attend);
        if !is_greeting
            && self.launch.is_some_and(|launch| launch != u128::from(self.shared.launch))
        {
            return Err(Failure::Restarted.into());
        }
        let (shared, client, is_over) = (self.shared.clone(), self.client, self.is_over.clone());
        let work = move || {
            let epoch = shared.epoch().into();
            let job = Job { shared: &shared, client, epoch, sheet: Sheet::join(decoder.pieces)? };
            let watched = shared.clone();
            let check = move || match is_over.load(SeqCst) || watched.is_stopping.load(SeqCst) {
                true => Err("nobody is waiting for it".into()),
                false => Ok(()),
            };
            with_interrupts(check, || job.run(call))
        };
        let failed = |cause: JoinError| match cause.is_cancelled() {
            true => Failure::from(error!(Closed, "the server is stopping")),
            false => error!(Io, "the server failed: {cause}").into(),
        };
        Ok(tokio::task::spawn_blocking(work).await.map_err(failed)??)
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        self.is_over.store(true, SeqCst);
        self.client.into_iter().for_each(|client| self.shared.attendance.end_call(client));
    }
}

fn parse(json: &[u8]) -> Result<Call, Failure> {
    Ok(from_json("the request", json)?)
}

/// The schema with the JSON as its metadata, and then the rows.
fn send(Answer { json, sheet }: Answer) -> Result<Replies<FlightData>, Failure> {
    let Some((sheet, reserved)) = sheet else {
        let only = encode_schema(&Sheet::default())?.with_app_metadata(json);
        return Ok(stream::iter([Ok(only)]).boxed());
    };
    let first = encode_schema(&sheet)?.with_app_metadata(json);
    let rows_per_piece = (PIECE_BYTES * sheet.rows / sheet.bytes().max(1)).max(1);
    if sheet.rows <= rows_per_piece {
        return Ok(stream::iter([Ok(first), Ok(encode_rows(&sheet, 0..sheet.rows)?)]).boxed());
    }
    let (sheet, (progress, mut taken)) = (Arc::new(sheet), tokio::sync::watch::channel(()));
    let (watched, starts) = (Arc::downgrade(&sheet), (0..sheet.rows).step_by(rows_per_piece));
    tokio::spawn(async move {
        while let Ok(Ok(())) = tokio::time::timeout(LONGEST_STALL, taken.changed()).await {}
        drop((sheet, reserved));
    });
    let piece = move |start: usize| {
        progress.send_replace(());
        let stalled = || error!(TimedOut, "the reply was not taken for {LONGEST_STALL:?}");
        let sheet = watched.upgrade().ok_or_else(stalled)?;
        encode_rows(&sheet, start..sheet.rows.min(start + rows_per_piece))
    };
    let rest = starts.map(piece).map(|piece| piece.map_err(|error| Failure::from(error).into()));
    Ok(stream::iter(std::iter::once(Ok(first)).chain(rest)).boxed())
}

fn unsupported<T>() -> Answered<T> {
    Err(Status::unimplemented("replaydb serves DoGet, DoPut, DoExchange and DoAction"))
}

#[tonic::async_trait]
impl FlightService for Flight {
    type DoActionStream = Replies<arrow_flight::Result>;
    type DoExchangeStream = Replies<FlightData>;
    type DoGetStream = Replies<FlightData>;
    type DoPutStream = Replies<PutResult>;
    type HandshakeStream = Replies<HandshakeResponse>;
    type ListActionsStream = Replies<ActionType>;
    type ListFlightsStream = Replies<FlightInfo>;

    async fn do_exchange(
        &self,
        request: Request<Streaming<FlightData>>,
    ) -> Answered<Replies<FlightData>> {
        let visit = Visit::new(&self.0, request.metadata());
        let (call, decoder) = visit.receive(request.into_inner()).await?;
        let stays_open = matches!(call, Call::Attend);
        let replies = send(visit.run(call, decoder).await?)?;
        if !stays_open {
            return Ok(Response::new(replies));
        }
        let silence =
            stream::unfold(visit, |visit| async { Some((std::future::pending().await, visit)) });
        Ok(Response::new(replies.chain(silence).boxed()))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Answered<Replies<FlightData>> {
        let (visit, call) =
            (Visit::new(&self.0, request.metadata()), parse(&request.get_ref().ticket)?);
        Ok(Response::new(send(visit.run(call, IpcDecoder::default()).await?)?))
    }

    async fn do_put(
        &self,
        request: Request<Streaming<FlightData>>,
    ) -> Answered<Replies<PutResult>> {
        let visit = Visit::new(&self.0, request.metadata());
        let (call, decoder) = visit.receive(request.into_inner()).await?;
        let app_metadata = visit.run(call, decoder).await?.json.into();
        Ok(Response::new(stream::iter([Ok(PutResult { app_metadata })]).boxed()))
    }

    async fn do_action(&self, request: Request<Action>) -> Answered<Replies<arrow_flight::Result>> {
        let (visit, Action { r#type, body }) =
            (Visit::new(&self.0, request.metadata()), request.into_inner());
        let mut call: serde_json::Map<_, _> =
            from_json("the action", if body.is_empty() { b"{}" } else { &body })
                .map_err(Failure::from)?;
        call.insert("op".into(), r#type.into());
        let call = parse(serde_json::Value::from(call).to_string().as_bytes())?;
        let body = visit.run(call, IpcDecoder::default()).await?.json.into();
        Ok(Response::new(stream::iter([Ok(arrow_flight::Result { body })]).boxed()))
    }

    async fn list_actions(&self, _: Request<Empty>) -> Answered<Replies<ActionType>> {
        let action = |(name, what): (&str, &str)| ActionType {
            r#type: name.into(),
            description: what.into(),
        };
        Ok(Response::new(stream::iter(ACTIONS.map(action).map(Ok)).boxed()))
    }

    async fn handshake(
        &self,
        _: Request<Streaming<HandshakeRequest>>,
    ) -> Answered<Self::HandshakeStream> {
        unsupported()
    }

    async fn list_flights(&self, _: Request<Criteria>) -> Answered<Replies<FlightInfo>> {
        Ok(Response::new(stream::empty().boxed()))
    }

    async fn get_flight_info(&self, _: Request<FlightDescriptor>) -> Answered<FlightInfo> {
        unsupported()
    }

    async fn poll_flight_info(&self, _: Request<FlightDescriptor>) -> Answered<PollInfo> {
        unsupported()
    }

    async fn get_schema(&self, _: Request<FlightDescriptor>) -> Answered<SchemaResult> {
        unsupported()
    }
}
