//! Datasets on the Hugging Face Hub, with the calls and variables of `huggingface_hub`.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use engine::model::{Result, bail, error};
use reqwest::header::HeaderMap;
use reqwest::{Request, Url};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::failure::Fetched;
use super::service::{Entry, Found, Service, check_file_count, is_set, variable};
use super::web::{Web, redirected, text};

pub(super) const ACCESS: &str = "check the name; a private or gated dataset needs the token of an \
    account that may read it, from HF_TOKEN or `hf auth login`";

#[derive(Clone)]
pub(super) struct Repository {
    pub owner: String,
    pub name: String,
    pub revision: String,
}

struct Hub {
    web: Arc<Web>,
    endpoint: Url,
    token: Option<String>,
    /// Its revision is a commit, so a push during the import changes nothing.
    repository: Repository,
}

#[derive(Deserialize)]
struct Commit {
    sha: String,
}

#[derive(Deserialize)]
struct TreeEntry {
    #[serde(rename = "type")]
    kind: String,
    path: String,
    #[serde(default)]
    size: u64,
    oid: String,
}

pub(super) fn endpoint() -> Result<Url> {
    let given = variable("HF_ENDPOINT");
    match Url::parse(given.as_deref().unwrap_or("https://huggingface.co")) {
        Ok(url) if url.scheme().starts_with("http") => Ok(url),
        _ => bail!(InvalidInput, "HF_ENDPOINT is not an http or https URL"),
    }
}

fn token() -> Option<String> {
    let path = |name| {
        let path = PathBuf::from(variable(name)?);
        let in_home = path.strip_prefix("~").ok().and_then(|p| Some(std::env::home_dir()?.join(p)));
        Some(in_home.unwrap_or(path))
    };
    let cache = || path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
    let home = || path("HF_HOME").or_else(|| Some(cache()?.join("huggingface")));
    let file = || path("HF_TOKEN_PATH").or_else(|| Some(home()?.join("token")));
    let given = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN"));
    let token = given.or_else(|| std::fs::read_to_string(file()?).ok())?;
    let is_wanted = !token.trim().is_empty() && !is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN");
    is_wanted.then(|| token.trim().into())
}

pub(super) async fn find(web: Arc<Web>, repository: &Repository, key: &str) -> Fetched<Found> {
    if is_set("HF_HUB_OFFLINE") {
        return Err(error!(InvalidInput, "HF_HUB_OFFLINE is set, so the hub is not asked").into());
    }
    let mut hub =
        Hub { web, endpoint: endpoint()?, token: token(), repository: repository.clone() };
    let request = hub.request(&["api", "datasets"], "revision", [], Some("expand=sha"))?;
    hub.repository.revision = hub.json::<Commit>(&request).await?.0.sha;
    let files = match hub.list(key, true).await {
        // Only a folder has a tree.
        Err(failure) if failure.is_absence() && !key.is_empty() => {
            let mut beside = hub.list(key.rsplit_once('/').map_or("", |key| key.0), false).await?;
            beside.retain(|file| file.key == key);
            beside
        }
        files => files?,
    };
    Ok((Arc::new(hub), files))
}

impl Hub {
    /// For `START/OWNER/NAME/VERB/REVISION/REST`.
    fn request<'a>(
        &self,
        start: &[&str],
        verb: &str,
        rest: impl IntoIterator<Item = &'a str>,
        query: Option<&str>,
    ) -> Fetched<Request> {
        let (mut url, Repository { owner, name, revision }) =
            (self.endpoint.clone(), &self.repository);
        if let Ok(mut levels) = url.path_segments_mut() {
            levels.pop_if_empty().extend(start).extend([owner, name, verb, revision]).extend(rest);
        }
        url.set_query(query);
        let request = self.web.client.get(url);
        Ok(self.token.iter().fold(request, |request, token| request.bearer_auth(token)).build()?)
    }

    async fn json<T: DeserializeOwned>(&self, request: &Request) -> Fetched<(T, HeaderMap)> {
        let (_, headers, body) = self.web.whole(request).await?;
        let strange = |_| error!(Disconnected, "the answer is not a hub's; check HF_ENDPOINT");
        Ok((serde_json::from_slice(&body).map_err(strange)?, headers))
    }
}

/// From `Link: <URL>; rel="next"`.
fn next_page(headers: &HeaderMap) -> Option<&str> {
    let mut links = text(headers, "link")?.split('<').filter_map(|link| link.split_once('>'));
    links.find(|link| link.1.replace('"', "").contains("rel=next")).map(|link| link.0)
}

#[async_trait]
impl Service for Hub {
    async fn list(&self, folder: &str, is_deep: bool) -> Fetched<Vec<Entry>> {
        let query = format!("recursive={is_deep}&expand=false");
        let folder = Some(folder).filter(|folder| !folder.is_empty());
        let first = self.request(&["api", "datasets"], "tree", folder, Some(&query))?;
        let (mut files, mut next, mut count) = (Vec::new(), Some(first.url().clone()), 0);
        while let Some(url) = next {
            let request = redirected(&first, url);
            let (page, headers) = self.json::<Vec<TreeEntry>>(&request).await?;
            count += page.len().max(1);
            check_file_count(count)?;
            for TreeEntry { path, size, oid, .. } in page.into_iter().filter(|e| e.kind == "file") {
                files.push(Entry { key: path, size, version: oid, scope: String::new() });
            }
            let malformed = |_| error!(Disconnected, "the link to the next page is malformed");
            let link = next_page(&headers).map(|link| request.url().join(link));
            next = link.transpose().map_err(malformed)?;
        }
        Ok(files)
    }

    async fn read(&self, file: &Entry, range: Range<u64>) -> Fetched<Bytes> {
        let request = self.request(&["datasets"], "resolve", file.key.split('/'), None)?;
        self.web.range(&request, range, (file.size, None)).await
    }
}
