//! HTTP for every service: redirects, retries and rate limits.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant, SystemTime};

use bytes::Bytes;
use engine::model::error;
use parking_lot::Mutex;
use reqwest::header::{self, HeaderMap, HeaderValue};
use reqwest::{Client, Request, Response, StatusCode, Url, redirect};

use super::failure::{Failure, Fetched};

const MAX_REDIRECTS: usize = 10;
/// With pauses that double, they last about half a minute.
const RETRIES: u32 = 7;
/// Until a server has answered, a wrong address is likelier than an outage.
const RETRIES_TO_CONNECT: u32 = 2;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub's limits are for five minutes, and S3's signatures last for fifteen.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const READ_TIMEOUT: Duration = Duration::from_secs(30);
/// A cloud's metadata service answers at once, or is not there.
const METADATA_TIMEOUT: Duration = Duration::from_secs(1);
const MAX_BODY_BYTES: usize = 64 << 20;
const MAX_REFUSAL_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Web {
    pub client: Client,
    retries: u32,
    has_connected: AtomicBool,
    /// A rate limit holds for all requests.
    resumes_at: Mutex<Instant>,
    /// Where files have been redirected to. Asking again for each range would use up a rate limit.
    redirects: Mutex<HashMap<Url, Url>>,
    pub received_bytes: AtomicU64,
}

impl Web {
    pub fn new() -> Fetched<Self> {
        let mut roots = rustls::RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self::with(Client::builder().connect_timeout(CONNECT_TIMEOUT), roots, RETRIES)
    }

    pub fn for_metadata() -> Fetched<Self> {
        let builder = Client::builder().no_proxy().connect_timeout(METADATA_TIMEOUT);
        Self::with(builder, rustls::RootCertStore::empty(), 0)
    }

    fn with(
        builder: reqwest::ClientBuilder,
        roots: rustls::RootCertStore,
        retries: u32,
    ) -> Fetched<Self> {
        #[allow(deprecated, reason = "the other provider needs CMake")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls = rustls::ClientConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|cause| error!(Io, "cannot set up TLS: {cause}"))?;
        let as_stored = [(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"))];
        let builder = builder
            .tls_backend_preconfigured(tls.with_root_certificates(roots).with_no_client_auth())
            .user_agent(concat!("replaydb/", env!("CARGO_PKG_VERSION")))
            .default_headers(HeaderMap::from_iter(as_stored))
            .redirect(redirect::Policy::none())
            .read_timeout(READ_TIMEOUT);
        Ok(Self {
            client: builder.build()?,
            retries,
            has_connected: AtomicBool::new(false),
            resumes_at: Mutex::new(Instant::now()),
            redirects: Mutex::default(),
            received_bytes: AtomicU64::new(0),
        })
    }

    /// What is left of the wait that a server has asked for.
    pub fn wait(&self) -> Duration {
        self.resumes_at.lock().saturating_duration_since(Instant::now())
    }

    /// Gives a successful response to `take`, and starts again if either fails for the moment.
    pub async fn send<T, F: Future<Output = Fetched<T>>>(
        &self,
        request: &Request,
        take: impl Fn(Response) -> F,
    ) -> Fetched<T> {
        let mut retries = 0;
        loop {
            while !self.wait().is_zero() {
                tokio::time::sleep(self.wait()).await;
            }
            let (failure, wait) = match self.follow(request).await {
                Ok(response) if response.status().is_success() => match take(response).await {
                    Ok(taken) => return Ok(taken),
                    Err(failure) => (failure, None),
                },
                Ok(response) => {
                    let wait = wait_asked_for(response.headers());
                    (self.refusal(response).await, wait)
                }
                Err(failure) => (failure, None),
            };
            let is_first = !self.has_connected.load(Relaxed);
            let most = if is_first { RETRIES_TO_CONNECT.min(self.retries) } else { self.retries };
            if !failure.is_passing() || retries >= most {
                return Err(failure);
            }
            match wait {
                Some(wait) if wait > LONGEST_WAIT => {
                    let seconds = wait.as_secs();
                    let advice = "the same import will then go on from here";
                    let error =
                        error!(Disconnected, "{failure}, and to wait {seconds} s; {advice}");
                    return Err(error.into());
                }
                Some(wait) => {
                    let mut resumes_at = self.resumes_at.lock();
                    *resumes_at = (Instant::now() + wait).max(*resumes_at);
                }
                None => {
                    let pause = FIRST_PAUSE * (1 << retries);
                    tokio::time::sleep(pause.mul_f32(rand::random_range(0.75..1.25))).await;
                }
            }
            retries += 1;
        }
    }

    async fn follow(&self, request: &Request) -> Fetched<Response> {
        let mut url = request.url().clone();
        for _ in 0..=MAX_REDIRECTS {
            let response = self.client.execute(redirected(request, url.clone())).await?;
            self.has_connected.store(true, Relaxed);
            let location = text(response.headers(), "location");
            let next = location.filter(|_| response.status().is_redirection());
            let Some(next) = next.and_then(|next| url.join(next).ok()) else { return Ok(response) };
            if next.scheme() != "https" && next.scheme() != url.scheme() {
                bail_with("it redirects to a URL that is not encrypted")?;
            }
            url = next;
        }
        bail_with("it redirects in a circle")
    }

    async fn refusal(&self, response: Response) -> Failure {
        let (status, headers) = (response.status(), response.headers().clone());
        let body = self.body(response, MAX_REFUSAL_BYTES).await.unwrap_or_default();
        let body = String::from_utf8_lossy(&body);
        let in_xml = || Some(body.split_once("<Code>")?.1.split_once('<')?.0);
        let is_word = |word: &&str| {
            word.len() < 40 && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
        };
        let code = text(&headers, "x-error-code").or_else(in_xml).filter(is_word).map(Into::into);
        let region = text(&headers, "x-amz-bucket-region").filter(is_word).map(Into::into);
        Failure::Refused { status, code, region }
    }

    pub async fn chunk(&self, response: &mut Response) -> Fetched<Option<Bytes>> {
        let chunk = response.chunk().await?;
        self.received_bytes.fetch_add(chunk.as_ref().map_or(0, Bytes::len) as u64, Relaxed);
        Ok(chunk)
    }

    async fn body(&self, mut response: Response, limit: usize) -> Fetched<Bytes> {
        let expected = response.content_length().unwrap_or(0).min(limit as u64);
        let mut body = Vec::with_capacity(expected as usize);
        while let Some(chunk) = self.chunk(&mut response).await? {
            if body.len() + chunk.len() > limit {
                bail_with(&format!("the server's answer has over {limit} bytes"))?;
            }
            body.extend_from_slice(&chunk);
        }
        Ok(body.into())
    }

    /// For an answer that is not large.
    pub async fn whole(&self, request: &Request) -> Fetched<(StatusCode, HeaderMap, Bytes)> {
        let take = |response: Response| async {
            let (status, headers) = (response.status(), response.headers().clone());
            Ok((status, headers, self.body(response, MAX_BODY_BYTES).await?))
        };
        self.send(request, take).await
    }

    /// Some of a file that must still have this size, and this entity tag if one is given.
    pub async fn range(
        &self,
        request: &Request,
        range: Range<u64>,
        (size, tag): (u64, Option<&str>),
    ) -> Fetched<Bytes> {
        let (first, range) = (request.url(), &range);
        let take = |mut response: Response| async move {
            let (start, found) = match response.status() {
                StatusCode::PARTIAL_CONTENT => content_range(response.headers()).unzip(),
                _ => (Some(0), response.content_length()),
            };
            let has_other_tag = tag.is_some() && tag != text(response.headers(), "etag");
            if has_other_tag || found.is_some_and(|found| found != size) {
                return Err(Failure::Changed);
            }
            let Some(skip) = start.and_then(|start| range.start.checked_sub(start)) else {
                return bail_with("the server sent other bytes than were asked for");
            };
            if response.url().origin() != first.origin() {
                self.redirects.lock().insert(first.clone(), response.url().clone());
            }
            let (mut skip, len) = (skip as usize, (range.end - range.start) as usize);
            let mut bytes = Vec::with_capacity(len);
            // Reading to the end lets the connection be used again.
            while let Some(chunk) = self.chunk(&mut response).await? {
                let own = &chunk[skip.min(chunk.len())..];
                skip = skip.saturating_sub(chunk.len());
                let room = len - bytes.len();
                bytes.extend_from_slice(&own[..own.len().min(room)]);
                if own.len() > room {
                    break;
                }
            }
            match bytes.len() == len {
                true => Ok(Bytes::from(bytes)),
                false => Err(Failure::Broken("the answer was cut off".into())),
            }
        };
        let request = with_range(request, range.clone());
        let known = self.redirects.lock().get(first).cloned();
        if let Some(url) = known {
            match self.send(&redirected(&request, url), take).await {
                // Its signature may have run out.
                Err(failure) if failure.status().is_some() && !failure.is_passing() => {}
                outcome => return outcome,
            }
        }
        self.send(&request, take).await.map_err(Failure::of_listed_file)
    }
}

fn bail_with<T>(cause: &str) -> Fetched<T> {
    Err(error!(Disconnected, "{cause}").into())
}

/// Another origin gets no header but the range, and no body, and so no credentials of any kind.
pub(super) fn redirected(request: &Request, url: Url) -> Request {
    let is_own = url.origin() == request.url().origin();
    let mut next = request.try_clone().filter(|_| is_own).unwrap_or_else(|| {
        let mut bare = Request::new(request.method().clone(), url.clone());
        let range = request.headers().get(header::RANGE);
        bare.headers_mut().extend(range.map(|range| (header::RANGE, range.clone())));
        bare
    });
    *next.url_mut() = url;
    next
}

pub(super) fn with_range(request: &Request, range: Range<u64>) -> Request {
    let mut request = redirected(request, request.url().clone());
    let value = HeaderValue::try_from(format!("bytes={}-{}", range.start, range.end - 1));
    request.headers_mut().extend(value.ok().map(|value| (header::RANGE, value)));
    request
}

pub(super) fn text<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}

/// Where a partial answer starts, and the size of the whole file.
pub(super) fn content_range(headers: &HeaderMap) -> Option<(u64, u64)> {
    let (range, size) = text(headers, "content-range")?.strip_prefix("bytes ")?.split_once('/')?;
    Some((range.split_once('-')?.0.parse().ok()?, size.parse().ok()?))
}

/// By the hub's `RateLimit: "api";r=0;t=55`, or by `Retry-After`.
fn wait_asked_for(headers: &HeaderMap) -> Option<Duration> {
    let limit = |name: &str| {
        let mut members = text(headers, "ratelimit")?.split([';', ',']);
        members.find_map(|member| member.trim().strip_prefix(name)?.parse::<u64>().ok())
    };
    if let (Some(0), Some(seconds)) = (limit("r="), limit("t=")) {
        // It is rounded down.
        return Some(Duration::from_secs(seconds.saturating_add(1)));
    }
    let after = text(headers, "retry-after")?;
    after.parse().ok().map(Duration::from_secs).or_else(|| {
        let date = chrono::DateTime::parse_from_rfc2822(after).ok()?;
        SystemTime::from(date).duration_since(SystemTime::now()).ok()
    })
}
