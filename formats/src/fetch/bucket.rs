//! S3 and Google Cloud Storage. `object_store` signs and parses, and [`Web`] sends.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use engine::model::error;
use futures::TryStreamExt;
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
};
use object_store::path::Path as Key;
use object_store::{
    ClientConfigKey, ClientOptions, GetOptions, ObjectMeta, ObjectStore, ObjectStoreExt,
    RetryConfig,
};

use super::failure::{Failure, Fetched};
use super::service::{Entry, Found, Service, check_file_count};
use super::web::Web;

/// How one cloud's buckets are reached.
pub(super) trait Cloud: Sync {
    /// Whether the user has given credentials.
    fn has_credentials(&self) -> bool;

    /// Whether the metadata service of the machine may be asked for some.
    fn may_ask_machine(&self) -> bool;

    fn store(&self, is_signed: bool, region: Option<&str>) -> Fetched<Box<dyn ObjectStore>>;
}

struct Bucket {
    store: Box<dyn ObjectStore>,
    root: String,
}

/// Without credentials, a bucket is first taken to be public. Looking for a metadata service takes
/// seconds where there is none.
pub(super) async fn find(cloud: &dyn Cloud, root: &str, key: &str) -> Fetched<Found> {
    match find_as(cloud, cloud.has_credentials(), root, key).await {
        Err(denial)
            if denial.is_denial() && !cloud.has_credentials() && cloud.may_ask_machine() =>
        {
            find_as(cloud, true, root, key).await.map_err(|_| denial)
        }
        found => found,
    }
}

async fn find_as(cloud: &dyn Cloud, is_signed: bool, root: &str, key: &str) -> Fetched<Found> {
    let mut bucket = Bucket { store: cloud.store(is_signed, None)?, root: root.into() };
    let mut files = bucket.files_at(key).await;
    if let Err(Failure::Refused { status, region: Some(region), .. }) = &files
        && matches!(status.as_u16(), 301 | 400)
    {
        bucket.store = cloud.store(is_signed, Some(region))?;
        files = bucket.files_at(key).await;
    }
    Ok((Arc::new(bucket), files?))
}

impl Bucket {
    /// A file is asked for first, since one may be readable where listing is not allowed.
    async fn files_at(&self, key: &str) -> Fetched<Vec<Entry>> {
        let mut file = None;
        if !key.is_empty() {
            match self.store.head(&parse(key)?).await.map_err(Failure::from) {
                Ok(found) if found.size > 0 => return Ok(vec![self.entry(found)]),
                // It may only mark a folder.
                Ok(found) => file = Some(self.entry(found)),
                // The listing's refusal has the reason, which one without a body lacks.
                Err(failure) if failure.status().is_some() && !failure.is_passing() => {}
                Err(failure) => return Err(failure),
            }
        }
        let files = self.list(key, true).await?;
        Ok(if files.is_empty() { Vec::from_iter(file) } else { files })
    }

    fn entry(&self, file: ObjectMeta) -> Entry {
        let (version, key) = (version(&file), String::from(file.location));
        Entry { size: file.size, version, scope: format!("{}/{key}", self.root), key }
    }
}

fn version(file: &ObjectMeta) -> String {
    match &file.e_tag {
        Some(tag) => tag.trim_start_matches("W/").trim_matches('"').into(),
        None => file.last_modified.timestamp().to_string(),
    }
}

fn parse(key: &str) -> Fetched<Key> {
    Ok(Key::parse(key).map_err(object_store::Error::from)?)
}

#[async_trait]
impl Service for Bucket {
    async fn list(&self, folder: &str, is_deep: bool) -> Fetched<Vec<Entry>> {
        let folder = parse(folder)?;
        if !is_deep {
            let files = self.store.list_with_delimiter(Some(&folder)).await?.objects;
            return Ok(files.into_iter().map(|file| self.entry(file)).collect());
        }
        let (mut listed, mut files) = (self.store.list(Some(&folder)), Vec::new());
        while let Some(file) = listed.try_next().await? {
            files.push(self.entry(file));
            check_file_count(files.len())?;
        }
        Ok(files)
    }

    async fn read(&self, file: &Entry, range: Range<u64>) -> Fetched<Bytes> {
        let options = GetOptions { range: Some(range.into()), ..GetOptions::default() };
        let found = self.store.get_opts(&parse(&file.key)?, options).await;
        let found = found.map_err(|cause| Failure::from(cause).of_listed_file())?;
        if found.meta.size != file.size || version(&found.meta) != file.version {
            return Err(Failure::Changed);
        }
        Ok(found.bytes().await?)
    }
}

impl From<object_store::Error> for Failure {
    fn from(error: object_store::Error) -> Self {
        let first: &(dyn std::error::Error + 'static) = &error;
        let mut causes = std::iter::successors(Some(first), |cause| cause.source());
        let own = causes.find_map(|cause| cause.downcast_ref::<Self>().cloned());
        own.unwrap_or_else(|| error!(Io, "{error}").into())
    }
}

/// [`Web`] has done that.
pub(super) fn no_retries() -> RetryConfig {
    RetryConfig { max_retries: 0, ..RetryConfig::default() }
}

#[derive(Debug)]
pub(super) struct Connector(pub Arc<Web>);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        // Only for a metadata service does the library change this.
        let timeout = |of: &ClientOptions| of.get_config_value(&ClientConfigKey::ConnectTimeout);
        if timeout(options) == timeout(&ClientOptions::new()) {
            return Ok(HttpClient::new(Self(self.0.clone())));
        }
        let web = Web::for_metadata()
            .map_err(|cause| object_store::Error::Generic { store: "", source: cause.into() })?;
        Ok(HttpClient::new(Self(web.into())))
    }
}

#[async_trait]
impl HttpService for Connector {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (head, body) = request.into_parts();
        let send = async {
            let request = self.0.client.request(head.method, head.uri.to_string());
            let body = body.as_bytes().cloned().unwrap_or_default();
            self.0.whole(&request.headers(head.headers).body(body).build()?).await
        };
        let (status, headers, body) =
            send.await.map_err(|failure| HttpError::new(HttpErrorKind::Unknown, failure))?;
        let mut response = HttpResponse::new(body.into());
        (*response.status_mut(), *response.headers_mut()) = (status, headers);
        Ok(response)
    }
}
