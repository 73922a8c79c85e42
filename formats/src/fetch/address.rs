//! What a source's URL names. No message here repeats a URL, which may hold a secret.

use std::path::Path;

use engine::model::{Result, bail, error};
use percent_encoding::percent_decode_str;
use reqwest::Url;

use super::hub::{self, Repository};

const SCHEMES: [&str; 6] = ["hf", "s3", "gs", "gcs", "https", "http"];

pub(super) enum Host {
    Hub(Repository),
    S3(String),
    Google(String),
    /// With its query and password.
    Site(Url),
}

pub(super) struct Address {
    pub host: Host,
    /// The URL of the repository, bucket or site, which can be shown.
    pub root: String,
    /// The file or folder within that.
    pub key: String,
}

impl Address {
    /// `None` for a path.
    pub fn parse(source: &Path) -> Result<Option<Self>> {
        let text = source.to_string_lossy();
        let Some((scheme, rest)) = text.split_once(":/") else { return Ok(None) };
        let scheme = scheme.to_ascii_lowercase();
        if !SCHEMES.contains(&&*scheme) {
            let is_scheme = scheme.len() > 1 && scheme.chars().all(char::is_alphanumeric);
            if is_scheme && rest.starts_with('/') {
                bail!(InvalidInput, "{scheme}:// cannot be read; hf, s3, gs and https URLs can");
            }
            return Ok(None);
        }
        // Python's `Path` leaves one slash of the two.
        let rest = rest.strip_prefix('/').unwrap_or(rest);
        if scheme.starts_with("http") {
            let url = Url::parse(&format!("{scheme}://{rest}"));
            let url = url.map_err(|cause| error!(InvalidInput, "a URL is malformed: {cause}"))?;
            return Self::on_web(url).map(Some);
        }
        let (first, key) = rest.split_once('/').unwrap_or((rest, ""));
        if first.contains([':', '@']) || rest.contains('?') {
            bail!(
                InvalidInput,
                "a URL of {scheme}:// takes no user, port or query; credentials and endpoints come \
                 from the environment"
            );
        }
        let is_bucket_name = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let host = match &*scheme {
            "hf" if first == "datasets" => return Self::on_hub(key).map(Some),
            "hf" => return Self::on_hub("").map(Some),
            _ if !is_key(first) || !first.chars().all(is_bucket_name) => {
                bail!(InvalidInput, "a bucket's URL is {scheme}://BUCKET[/PATH]")
            }
            "s3" => Host::S3(first.into()),
            _ => Host::Google(first.into()),
        };
        Self::new(host, format!("{scheme}://{first}"), key).map(Some)
    }

    fn new(host: Host, root: String, key: &str) -> Result<Self> {
        let key = key.trim_matches('/');
        if !key.is_empty() && !is_key(key) {
            bail!(InvalidInput, "{root}: the path {key:?} has a level that is empty, . or ..");
        }
        Ok(Self { host, root, key: key.into() })
    }

    /// From `OWNER/NAME[@REVISION][/PATH]`.
    fn on_hub(text: &str) -> Result<Self> {
        let (owner, rest) = text.split_once('/').unwrap_or((text, ""));
        let (name, rest) = rest.split_at(rest.find(['@', '/']).unwrap_or(rest.len()));
        let (revision, key) = match rest.strip_prefix('@') {
            None => (None, rest),
            Some(rest) => {
                // Only these may have their slashes as they are.
                let is_special = ["refs/pr/", "refs/convert/"].iter().any(|r| rest.starts_with(r));
                let end = rest.match_indices('/').nth(if is_special { 2 } else { 0 });
                let (revision, key) = rest.split_at(end.map_or(rest.len(), |end| end.0));
                (Some(revision), key)
            }
        };
        if !is_key(owner) || !is_key(name) || revision == Some("") {
            bail!(InvalidInput, "a dataset's URL is hf://datasets/OWNER/NAME[@REVISION][/PATH]");
        }
        let at = revision.map(|revision| format!("@{revision}")).unwrap_or_default();
        let repository = Repository {
            owner: owner.into(),
            name: name.into(),
            revision: decoded(revision.unwrap_or("main")),
        };
        Self::new(Host::Hub(repository), format!("hf://datasets/{owner}/{name}{at}"), key)
    }

    fn on_web(url: Url) -> Result<Self> {
        let levels = url.path().split('/').filter(|level| !level.is_empty());
        let levels: Vec<&str> = levels.collect();
        // What a browser shows for a dataset of the hub.
        if url.username().is_empty() && hub::endpoint().is_ok_and(|at| at.origin() == url.origin())
        {
            match levels[..] {
                ["datasets", owner, name] => return Self::on_hub(&format!("{owner}/{name}")),
                ["datasets", owner, name, "tree" | "blob" | "resolve", revision, ref key @ ..] => {
                    let key = decoded(&key.join("/"));
                    return Self::on_hub(&format!("{owner}/{name}@{revision}/{key}"));
                }
                _ => {}
            }
        }
        let key = Some(decoded(&levels.join("/"))).filter(|key| is_key(key));
        let root = url.origin().ascii_serialization();
        Self::new(Host::Site(url), root, key.as_deref().unwrap_or("index"))
    }

    /// What its root is called, as a folder would be.
    pub fn root_name(&self) -> &str {
        match &self.host {
            Host::Hub(repository) => &repository.name,
            Host::S3(bucket) | Host::Google(bucket) => bucket,
            Host::Site(_) => "site",
        }
    }

    pub fn shown(&self) -> String {
        format!("{}/{}", self.root, self.key).trim_end_matches('/').into()
    }
}

/// Whether it leads to somewhere within a folder that it is joined to.
pub(super) fn is_key(key: &str) -> bool {
    let is_name = |level: &str| {
        !level.contains('\0') && Path::new(level).file_name().is_some_and(|name| name == level)
    };
    key.split('/').all(is_name)
}

fn decoded(text: &str) -> String {
    percent_decode_str(text).decode_utf8_lossy().into()
}
