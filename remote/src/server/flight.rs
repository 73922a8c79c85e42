//! Arrow Flight, for other programs. Each of its methods is another way to send the same calls,
//! and to take their answers.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use arrow_flight::flight_service_server::{FlightService, FlightServiceServer};
use arrow_flight::{
    Action, ActionType, Criteria, Empty, FlightData, FlightDescriptor, FlightInfo,
    HandshakeRequest, HandshakeResponse, PollInfo, PutResult, SchemaResult, Ticket,
};
use engine::model::{ErrorKind, Result, error};
use futures::stream::{self, BoxStream, StreamExt};
use http_body_util::BodyExt;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};
use tonic::body::Body;
use tonic::codegen::http;
use tonic::service::interceptor::InterceptedService;
use tonic::transport::Server;
use tonic::transport::server::Connected;
use tonic::{Code, Request, Response, Status, Streaming};
use tower::ServiceExt;

use super::job::Answer;
use super::listener::Access;
use super::{LONGEST_STALL, Shared};
use crate::ipc::{IpcDecoder, encode_rows, encode_schema};
use crate::protocol::{Call, Failure, PING_INTERVAL, PING_TIMEOUT, from_json};
use crate::sheet::Sheet;

const STREAM_WINDOW_BYTES: u32 = 4 << 20;
const CONNECTION_WINDOW_BYTES: u32 = 32 << 20;
const FRAME_BYTES: u32 = 1 << 20;
const MOST_CALLS_PER_CONNECTION: u32 = 64;
/// An error travels in headers, whose size clients limit.
const LONGEST_MESSAGE: usize = 2000;
/// Small enough to stay in the processor's cache while gRPC copies it.
const PIECE_BYTES: usize = 256 << 10;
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

pub(super) trait Connection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Connection for T {}

impl Connected for Box<dyn Connection> {
    type ConnectInfo = ();

    fn connect_info(&self) {}
}

pub(super) type Arrivals = UnboundedSender<Box<dyn Connection>>;

/// Serves the connections that are sent to it, all with the same access.
pub(super) fn serve(shared: &Arc<Shared>, access: Access) -> Arrivals {
    let check = move |request: Request<()>| {
        let header = request.metadata().get("authorization");
        let token = header.and_then(|header| header.to_str().ok()?.strip_prefix("Bearer "));
        access.check(token).map_err(Failure::from)?;
        Ok(request)
    };
    let service = FlightServiceServer::new(Flight(shared.clone()))
        .max_decoding_message_size(shared.max_request_bytes);
    let service = InterceptedService::new(service, check).map_request(fail_if_cancelled);
    let server = Server::builder()
        .initial_stream_window_size(STREAM_WINDOW_BYTES)
        .initial_connection_window_size(CONNECTION_WINDOW_BYTES)
        .max_frame_size(FRAME_BYTES)
        .max_concurrent_streams(MOST_CALLS_PER_CONNECTION)
        .http2_keepalive_interval(Some(PING_INTERVAL))
        .http2_keepalive_timeout(Some(PING_TIMEOUT));
    let (arrivals, mut arrived) = unbounded_channel();
    let incoming = stream::poll_fn(move |context| arrived.poll_recv(context));
    tokio::spawn(server.serve_with_incoming(service, incoming.map(std::io::Result::Ok)));
    arrivals
}

/// tonic would pass off a request that its client has cancelled half-way as a whole one.
fn fail_if_cancelled(request: http::Request<Body>) -> http::Request<Body> {
    request.map(|body| Body::new(body.map_err(|status| Status::aborted(status.message()))))
}

/// Says that its call is over when it is dropped, which it is if the client has gone.
#[derive(Default)]
struct Awaited(Arc<AtomicBool>);

impl Drop for Awaited {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

struct Flight(Arc<Shared>);

impl Flight {
    /// Reads a request whose first message has the call as its descriptor's command.
    async fn receive(
        &self,
        mut messages: Streaming<FlightData>,
    ) -> Result<(Call, IpcDecoder), Status> {
        let (mut call, mut decoder, mut bytes) = (None, IpcDecoder::default(), 0);
        while let Some(data) = messages.message().await? {
            bytes += BYTES_PER_MESSAGE + data.data_header.len() + data.data_body.len();
            if bytes > self.0.max_request_bytes {
                let limit = self.0.max_request_bytes;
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
        let (shared, awaited) = (self.0.clone(), Awaited::default());
        let is_over = awaited.0.clone();
        let work = move || {
            let request = (call, Sheet::join(decoder.pieces)?);
            shared.carry_out(None, request, move || is_over.load(SeqCst))
        };
        let stopping = |_| Status::unavailable("the server is stopping");
        Ok(tokio::task::spawn_blocking(work).await.map_err(stopping)??)
    }
}

impl From<Failure> for Status {
    fn from(failure: Failure) -> Self {
        let error = match failure {
            Failure::Refused(error) => error,
            Failure::Unreachable(message) => return Self::unavailable(message),
            Failure::Restarted | Failure::UnknownSampler => return Self::not_found("no sampler"),
        };
        let code = match error.kind() {
            ErrorKind::Denied => Code::Unauthenticated,
            ErrorKind::InvalidInput | ErrorKind::StaleIds => Code::InvalidArgument,
            ErrorKind::NotFound | ErrorKind::MissingFile => Code::NotFound,
            ErrorKind::NothingToSample | ErrorKind::ReadOnly => Code::FailedPrecondition,
            ErrorKind::TimedOut => Code::DeadlineExceeded,
            ErrorKind::OutOfMemory => Code::ResourceExhausted,
            ErrorKind::Corrupt => Code::DataLoss,
            _ => Code::Internal,
        };
        let message = error.to_string();
        Self::new(code, &message[..message.floor_char_boundary(LONGEST_MESSAGE)])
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
        let (call, decoder) = self.receive(request.into_inner()).await?;
        Ok(Response::new(send(self.run(call, decoder).await?)?))
    }

    async fn do_get(&self, request: Request<Ticket>) -> Answered<Replies<FlightData>> {
        let call = parse(&request.get_ref().ticket)?;
        Ok(Response::new(send(self.run(call, IpcDecoder::default()).await?)?))
    }

    async fn do_put(
        &self,
        request: Request<Streaming<FlightData>>,
    ) -> Answered<Replies<PutResult>> {
        let (call, decoder) = self.receive(request.into_inner()).await?;
        let app_metadata = self.run(call, decoder).await?.json.into();
        Ok(Response::new(stream::iter([Ok(PutResult { app_metadata })]).boxed()))
    }

    async fn do_action(&self, request: Request<Action>) -> Answered<Replies<arrow_flight::Result>> {
        let Action { r#type, body } = request.into_inner();
        let mut call: serde_json::Map<_, _> =
            from_json("the action", if body.is_empty() { b"{}" } else { &body })
                .map_err(Failure::from)?;
        call.insert("op".into(), r#type.into());
        let call = parse(serde_json::Value::from(call).to_string().as_bytes())?;
        let body = self.run(call, IpcDecoder::default()).await?.json.into();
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
