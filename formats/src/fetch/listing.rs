//! Lists the sources that are URLs, and lays their files out as placeholders in a folder.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use engine::model::{Context, Result, bail};
use futures::{StreamExt, TryStreamExt, stream};
use xxhash_rust::xxh3::xxh3_128;

use super::address::{Address, Host, is_key};
use super::clouds::{self, Amazon, Google};
use super::failure::Fetched;
use super::folder::{make_placeholder, unwritable};
use super::service::{Entry, Found, Service};
use super::web::Web;
use super::{Surroundings, bucket, hub, site};

const SOURCES_AT_ONCE: usize = 8;

/// A source, and the folder that stands for its root.
pub(super) struct Placed {
    pub address: Address,
    pub root: PathBuf,
}

/// A file on a server, and its placeholder.
pub(super) struct RemoteFile {
    pub path: PathBuf,
    pub entry: Entry,
    pub service: Arc<dyn Service>,
    /// How its service is given credentials.
    pub access: &'static str,
}

impl RemoteFile {
    /// It stands for a hash of the content.
    pub fn fingerprint(&self) -> u128 {
        let Entry { size, version, scope, .. } = &self.entry;
        xxh3_128(format!("{size} {version} {scope}").as_bytes())
    }
}

/// Sources with one root share its folder, so that files which lie side by side still do.
pub(super) fn place(addresses: Vec<Address>, folder: &Path) -> Vec<Placed> {
    let (mut numbers, mut on_sites) = (HashMap::new(), HashMap::new());
    let place = |address: Address| {
        // URLs that differ only in their queries need a folder each.
        let repeats: &mut usize = on_sites.entry(address.shown()).or_default();
        *repeats += usize::from(matches!(address.host, Host::Site(_)));
        let count = numbers.len();
        let number = *numbers.entry((address.root.clone(), *repeats)).or_insert(count);
        Placed { root: folder.join(number.to_string()).join(address.root_name()), address }
    };
    addresses.into_iter().map(place).collect()
}

impl Placed {
    pub fn path(&self) -> PathBuf {
        self.root.join(&self.address.key).components().collect()
    }

    fn access(&self) -> &'static str {
        match self.address.host {
            Host::Hub(_) => hub::ACCESS,
            Host::S3(_) => clouds::S3_ACCESS,
            Host::Google(_) => clouds::GOOGLE_ACCESS,
            Host::Site(_) => site::ACCESS,
        }
    }

    async fn find(&self, web: Arc<Web>) -> Fetched<Found> {
        let Address { host, root, key } = &self.address;
        match host {
            Host::Hub(repository) => hub::find(web, repository, key).await,
            Host::S3(name) => bucket::find(&Amazon::new(web, name)?, root, key).await,
            Host::Google(name) => bucket::find(&Google::new(web, name)?, root, key).await,
            Host::Site(url) => {
                let path = self.path();
                path.parent().map_or(Ok(()), fs::create_dir_all)?;
                site::find(web, url, key, &path).await
            }
        }
    }
}

/// The files of all sources, and those around them that readers look for.
pub(super) async fn list(
    web: Arc<Web>,
    sources: Arc<[Placed]>,
    surroundings: Surroundings,
) -> Result<Vec<RemoteFile>> {
    let find = |number: usize| {
        let (source, web) = (&sources[number], web.clone());
        async move {
            let found = source.find(web).await.map_err(|failure| failure.explain(source.access()));
            found.at(|| source.address.shown())
        }
    };
    let found = stream::iter(0..sources.len()).map(find).buffered(SOURCES_AT_ONCE);
    let found: Vec<Found> = found.try_collect().await?;
    let (mut files, mut listed) = (Vec::new(), HashSet::new());
    for (source, (service, mut entries)) in sources.iter().zip(found) {
        let (Placed { address, root }, access) = (source, source.access());
        if entries.is_empty() && !source.path().is_file() {
            bail!(MissingFile, "{}: there is no file or folder at this URL", address.shown());
        }
        for (folder, is_deep) in surroundings(&address.key) {
            if listed.insert((root, folder.clone(), is_deep)) {
                match service.list(&folder, is_deep).await {
                    Ok(others) => entries.extend(others),
                    Err(failure) if failure.is_denial() || failure.is_absence() => {}
                    Err(failure) => return Err(failure.explain(access).at(address.shown())),
                }
            }
        }
        // A name that no file could have is none that a dataset needs.
        for entry in entries.into_iter().filter(|entry| is_key(&entry.key)) {
            let (path, service) = (root.join(&entry.key), service.clone());
            files.push(RemoteFile { path, entry, service, access });
        }
    }
    files.sort_by(|a, b| alphanumeric_sort::compare_path(&a.path, &b.path));
    files.dedup_by(|a, b| a.path == b.path);
    Ok(files)
}

/// Leaves out the entries by which a bucket marks its folders.
pub(super) fn lay_out(files: &mut Vec<RemoteFile>, heed: impl Fn() -> Result<()>) -> Result<()> {
    let folders: HashSet<&Path> = files.iter().flat_map(|f| f.path.ancestors().skip(1)).collect();
    let folders: HashSet<PathBuf> = folders.into_iter().map(Into::into).collect();
    if let Some(file) = files.iter().find(|f| f.entry.size > 0 && folders.contains(&f.path)) {
        bail!(InvalidInput, "{}: it is both a file and a folder; rename one", file.path.display());
    }
    files.retain(|file| !folders.contains(&file.path));
    for folder in &folders {
        heed()?;
        fs::create_dir_all(folder).map_err(unwritable).at(|| folder.display())?;
    }
    files.iter().try_for_each(|RemoteFile { path, entry, .. }| {
        heed()?;
        make_placeholder(path, entry.size).map_err(unwritable).at(|| path.display())
    })
}
