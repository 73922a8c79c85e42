//! One file on any web server.

use std::fs::File;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use bytes::Bytes;
use engine::model::error;
use reqwest::{Request, Response, StatusCode, Url};
use xxhash_rust::xxh3::xxh3_128;

use super::failure::Fetched;
use super::service::{Entry, Found, Service};
use super::web::{Web, content_range, text, with_range};

pub(super) const ACCESS: &str =
    "a signed URL may have run out, and a password goes in as https://USER:PASSWORD@HOST/";

struct Site {
    web: Arc<Web>,
    request: Request,
}

/// Without ranges and a strong entity tag, pieces cannot be known to be of one version. The file is
/// then fetched to `path` at once, and is from there on a local one.
pub(super) async fn find(web: Arc<Web>, url: &Url, key: &str, path: &Path) -> Fetched<Found> {
    let request = web.client.get(url.clone()).build()?;
    let save = |mut response: Response| {
        let web = &web;
        async move {
            if text(response.headers(), "content-type").is_some_and(|t| t.starts_with("text/html"))
                && (url.path().ends_with('/') || response.url().path().ends_with('/'))
            {
                let advice = "a web server's folders cannot be listed, so name each file";
                return Err(error!(InvalidInput, "it is a web page; {advice}").into());
            }
            let mut file = File::create(path)?;
            while let Some(chunk) = web.chunk(&mut response).await? {
                file.write_all(&chunk)?;
            }
            Ok(())
        }
    };
    let look = |response: Response| async move {
        if response.status() != StatusCode::PARTIAL_CONTENT {
            return save(response).await.map(|()| Look::Saved);
        }
        let tag = text(response.headers(), "etag").filter(|tag| !tag.starts_with("W/"));
        Ok(match (content_range(response.headers()), tag) {
            (Some((_, size)), Some(tag)) => Look::Versioned(size, tag.into()),
            _ => Look::Unversioned,
        })
    };
    let mut files = Vec::new();
    match web.send(&with_range(&request, 0..1), look).await {
        Ok(Look::Saved) => {}
        Ok(Look::Versioned(size, version)) => {
            // A query may choose the file, but may also be a signature that is new each time.
            let start = web.range(&request, 0..size.clamp(1, 4096), (size, Some(&version))).await?;
            let origin = url.origin().ascii_serialization();
            let scope = format!("{origin}{} {:x}", url.path(), xxh3_128(&start));
            files.push(Entry { key: key.into(), size, version, scope });
        }
        // An empty file has no first byte.
        Err(failure) if failure.status() != Some(416) => return Err(failure),
        Ok(Look::Unversioned) | Err(_) => web.send(&request, save).await?,
    }
    Ok((Arc::new(Site { web, request }), files))
}

enum Look {
    Saved,
    Versioned(u64, String),
    Unversioned,
}

#[async_trait]
impl Service for Site {
    async fn list(&self, _: &str, _: bool) -> Fetched<Vec<Entry>> {
        Ok(Vec::new())
    }

    async fn read(&self, file: &Entry, range: Range<u64>) -> Fetched<Bytes> {
        self.web.range(&self.request, range, (file.size, Some(&file.version))).await
    }
}
