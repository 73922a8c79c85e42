//! The connection: one attempt at one call. Its own thread does all the talking.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{RecvTimeoutError, sync_channel};
use std::time::Duration;

use arrow_flight::flight_service_client::FlightServiceClient;
use arrow_flight::{FlightData, FlightDescriptor};
use bytes::Bytes;
use engine::model::ids::random_seed;
use engine::model::{Recycler, Result, error, interrupt};
use parking_lot::Mutex;
use serde::de::IgnoredAny;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Request, Streaming};

use super::{ConnectOptions, dial};
use crate::address::Address;
use crate::ipc::{IpcDecoder, encode_rows, encode_schema};
use crate::protocol::{
    CLIENT_HEADER, Call, Failure, LAUNCH_HEADER, Reply, authorization, from_json, to_json,
};
use crate::sheet::{Assembly, Sheet};

/// A write is not interrupted sooner, since it would then be unknown whether it has landed.
const WRITE_TURN: Duration = Duration::from_secs(1);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// A sheet as messages, which cost nothing to clone.
#[derive(Clone, Default)]
pub(super) struct Payload {
    messages: Vec<FlightData>,
    /// Memory for the reply's arrays.
    recycler: Option<Arc<Recycler>>,
}

impl Payload {
    pub fn for_reply_in(recycler: &Arc<Recycler>) -> Self {
        Self { messages: Vec::new(), recycler: Some(recycler.clone()) }
    }

    pub fn of(sheet: &Sheet) -> Result<Self> {
        Ok(Self {
            messages: vec![encode_schema(sheet)?, encode_rows(sheet, 0..sheet.rows)?],
            recycler: None,
        })
    }

    /// With room for the call itself.
    pub fn bytes(&self) -> usize {
        self.messages.iter().map(|data| 512 + data.data_header.len() + data.data_body.len()).sum()
    }
}

#[derive(Clone)]
struct Line {
    channel: Channel,
    headers: MetadataMap,
}

impl Line {
    async fn open(self, call: Vec<u8>, payload: Payload) -> Result<Streaming<FlightData>, Failure> {
        let mut messages = payload.messages;
        messages.resize(messages.len().max(1), FlightData::default());
        messages[0].flight_descriptor = Some(FlightDescriptor::new_cmd(call));
        let request =
            Request::from_parts(self.headers, Default::default(), futures::stream::iter(messages));
        let mut client =
            FlightServiceClient::new(self.channel).max_decoding_message_size(usize::MAX);
        Ok(client.do_exchange(request).await?.into_inner())
    }
}

pub(super) struct Link {
    runtime: Handle,
    line: Line,
    connections: Arc<AtomicU64>,
    /// Dropping it ends the thread, and with that the connection.
    stop: Mutex<Option<oneshot::Sender<()>>>,
}

impl Link {
    pub fn new(address: &Address, options: &ConnectOptions) -> Result<Self> {
        let mut headers = MetadataMap::new();
        let id = u128::from(random_seed()?) << 64 | u128::from(random_seed()?);
        insert_number(&mut headers, CLIENT_HEADER, id);
        if let Some(token) = &options.token {
            headers.insert("authorization", authorization(token)?);
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let channel = {
            let _context = runtime.enter();
            dial::channel(address, options)?
        };
        let (line, handle, (stop, stopped)) =
            (Line { channel, headers }, runtime.handle().clone(), oneshot::channel());
        let run = move || drop(runtime.block_on(stopped));
        std::thread::Builder::new().name("replaydb-client".into()).spawn(run)?;
        Ok(Self { runtime: handle, line, connections: Arc::default(), stop: Some(stop).into() })
    }

    /// How often it has got through to a server.
    pub fn connections(&self) -> u64 {
        self.connections.load(SeqCst)
    }

    /// Keeps a call open from now on, by which the server knows that this client is there.
    pub fn attend(&self) -> Result<()> {
        let (line, call, connections) =
            (self.line.clone(), to_json(&Call::Attend)?, self.connections.clone());
        self.runtime.spawn(async move {
            loop {
                if let Ok(mut replies) = line.clone().open(call.clone(), Payload::default()).await {
                    connections.fetch_add(1, SeqCst);
                    while let Ok(Some(_)) = replies.message().await {}
                }
                tokio::time::sleep(RETRY_INTERVAL).await;
            }
        });
        Ok(())
    }

    /// Returns the reply's JSON and its rows. `launch` is that of the server that it is meant for.
    pub fn call(
        &self,
        call: &Call,
        payload: &Payload,
        launch: u64,
    ) -> Result<(Bytes, Assembly), Failure> {
        let mut turn = if let Call::Write { .. } = call { WRITE_TURN } else { interrupt::TURN };
        let (mut line, call, payload) = (self.line.clone(), to_json(call)?, payload.clone());
        insert_number(&mut line.headers, LAUNCH_HEADER, launch.into());
        let recycler = payload.recycler.clone().unwrap_or_default();
        let exchange = async move { receive(line.open(call, payload).await?, &recycler).await };
        let (sender, outcome) = sync_channel(1);
        let task = self.runtime.spawn(async move { drop(sender.send(exchange.await)) });
        loop {
            match outcome.recv_timeout(std::mem::replace(&mut turn, interrupt::TURN)) {
                Ok(outcome) => return outcome,
                Err(RecvTimeoutError::Timeout) => {
                    if let Err(error) = interrupt::check() {
                        // Waiting for the task to end puts the cancellation before any later call.
                        task.abort();
                        drop(outcome.recv());
                        return Err(error.into());
                    }
                }
                Err(_) => return Err(error!(Closed, "the connection is closed").into()),
            }
        }
    }

    pub fn close(&self) {
        self.stop.lock().take();
    }
}

async fn receive(
    mut replies: Streaming<FlightData>,
    recycler: &Arc<Recycler>,
) -> Result<(Bytes, Assembly), Failure> {
    let cut_off = || Failure::Unreachable("the reply was cut off".into());
    let (first, mut decoder) =
        (replies.message().await?.ok_or_else(cut_off)?, IpcDecoder::default());
    let reply: Reply<IgnoredAny> = from_json("the reply", &first.app_metadata)?;
    let mut arrays = Assembly::new(reply.rows);
    decoder.push(&first)?;
    while let Some(data) = replies.message().await? {
        decoder.push(&data)?;
        decoder.pieces.drain(..).try_for_each(|piece| arrays.push(&piece, recycler))?;
    }
    if arrays.is_whole() { Ok((first.app_metadata, arrays)) } else { Err(cut_off()) }
}

fn insert_number(headers: &mut MetadataMap, name: &'static str, number: u128) {
    if let Ok(value) = format!("{number:x}").parse() {
        headers.insert(name, value);
    }
}
