//! The credentials and endpoints of Amazon's and Google's own tools.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use engine::model::{Result, bail, error};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey as S3Key};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey as GoogleKey};
use object_store::{ClientOptions, ObjectStore};
use reqwest::Url;

use super::bucket::{Cloud, Connector, no_retries};
use super::failure::Fetched;
use super::service::{is_set, variable};
use super::web::Web;

pub(super) const S3_ACCESS: &str = "credentials come from AWS_ACCESS_KEY_ID and \
    AWS_SECRET_ACCESS_KEY, the keys of AWS_PROFILE, or the machine's role; `aws configure \
    export-credentials --format env` gives any others, and AWS_SKIP_SIGNATURE=true sends none";
pub(super) const GOOGLE_ACCESS: &str = "credentials come from GOOGLE_APPLICATION_CREDENTIALS, \
    `gcloud auth application-default login`, or the machine's account; GOOGLE_SKIP_SIGNATURE=true \
    sends none";

/// The settings of a profile that are used, unless a variable is set.
const PROFILE_KEYS: [(&str, S3Key); 3] = [
    ("aws_access_key_id", S3Key::AccessKeyId),
    ("aws_secret_access_key", S3Key::SecretAccessKey),
    ("aws_session_token", S3Key::Token),
];
const S3_CREDENTIALS: [S3Key; 4] = [
    S3Key::AccessKeyId,
    S3Key::WebIdentityTokenFile,
    S3Key::ContainerCredentialsRelativeUri,
    S3Key::ContainerCredentialsFullUri,
];
const GOOGLE_CREDENTIALS: [GoogleKey; 4] = [
    GoogleKey::ServiceAccount,
    GoogleKey::ServiceAccountKey,
    GoogleKey::ApplicationCredentials,
    GoogleKey::BearerToken,
];

pub(super) struct Amazon(AmazonS3Builder);

impl Amazon {
    pub fn new(web: Arc<Web>, bucket: &str) -> Result<Self> {
        let given = std::env::vars_os().filter_map(|(name, _)| {
            let name = name.into_string().ok().filter(|name| name.starts_with("AWS_"))?;
            Some((name.to_lowercase().parse().ok()?, variable(&name)?))
        });
        let (mut settings, mut profile): (HashMap<S3Key, String>, _) = (given.collect(), profile());
        if !S3_CREDENTIALS.iter().any(|key| settings.contains_key(key)) {
            let keys =
                PROFILE_KEYS.iter().filter_map(|&(name, key)| Some((key, profile.remove(name)?)));
            settings.extend(keys);
        }
        let region = settings.remove(&S3Key::DefaultRegion).or_else(|| profile.remove("region"));
        for (key, value) in
            [(S3Key::Region, region), (S3Key::Endpoint, profile.remove("endpoint_url"))]
        {
            if let Some(value) = value {
                settings.entry(key).or_insert(value);
            }
        }
        for key in [S3Key::Endpoint, S3Key::S3Endpoint] {
            settings.get(&key).map_or(Ok(()), |url| check_endpoint("AWS_ENDPOINT_URL", url))?;
        }
        // The library panics on what cannot be in a header.
        let in_headers = [S3Key::AccessKeyId, S3Key::Token, S3Key::Region];
        let mut in_headers = in_headers.iter().filter_map(|key| settings.get(key));
        if in_headers.any(|value| !value.chars().all(|c| c.is_ascii_graphic())) {
            bail!(
                InvalidInput,
                "an AWS key, token or region has a space or a line break; remove it"
            );
        }
        let builder = settings
            .into_iter()
            .fold(AmazonS3Builder::new(), |all, (key, value)| all.with_config(key, value));
        let builder = builder.with_bucket_name(bucket).with_client_options(ClientOptions::new());
        Ok(Self(builder.with_retry(no_retries()).with_http_connector(Connector(web))))
    }
}

/// What `~/.aws/config` and `~/.aws/credentials` have for the chosen profile.
fn profile() -> HashMap<String, String> {
    let name = variable("AWS_PROFILE").unwrap_or_else(|| "default".into());
    let mut settings = HashMap::new();
    for (given, usual) in
        [("AWS_CONFIG_FILE", "config"), ("AWS_SHARED_CREDENTIALS_FILE", "credentials")]
    {
        let usual = || Some(std::env::home_dir()?.join(".aws").join(usual));
        let path = variable(given).map(PathBuf::from).or_else(usual);
        let text = path.and_then(|path| std::fs::read_to_string(path).ok()).unwrap_or_default();
        let mut is_own = false;
        for line in text.lines().map(str::trim) {
            if let Some((section, _)) = line.strip_prefix('[').and_then(|s| s.split_once(']')) {
                is_own = section.strip_prefix("profile ").unwrap_or(section).trim() == name;
            } else if let Some((key, value)) = line.split_once('=').filter(|_| is_own) {
                settings.insert(key.trim().to_lowercase(), value.trim().into());
            }
        }
    }
    settings
}

fn check_endpoint(name: &str, text: &str) -> Result<()> {
    let is_plain = |url: Url| {
        url.scheme().starts_with("http") && url.password().is_none() && url.query().is_none()
    };
    if !Url::parse(text).is_ok_and(is_plain) || !text.chars().all(|c| c.is_ascii_graphic()) {
        bail!(InvalidInput, "{name} must be an http or https URL, with no password or query");
    }
    Ok(())
}

impl Cloud for Amazon {
    fn has_credentials(&self) -> bool {
        !is_set("AWS_SKIP_SIGNATURE")
            && S3_CREDENTIALS.iter().any(|key| self.0.get_config_value(key).is_some())
    }

    fn may_ask_machine(&self) -> bool {
        !is_set("AWS_SKIP_SIGNATURE") && !is_set("AWS_EC2_METADATA_DISABLED")
    }

    fn store(&self, is_signed: bool, region: Option<&str>) -> Fetched<Box<dyn ObjectStore>> {
        let builder = self.0.clone().with_skip_signature(!is_signed);
        let builder = region.into_iter().fold(builder, AmazonS3Builder::with_region);
        let store =
            builder.build().map_err(|cause| error!(InvalidInput, "{cause}; {S3_ACCESS}"))?;
        Ok(Box::new(store))
    }
}

pub(super) struct Google(GoogleCloudStorageBuilder);

impl Google {
    pub fn new(web: Arc<Web>, bucket: &str) -> Result<Self> {
        let mut builder = GoogleCloudStorageBuilder::from_env().with_bucket_name(bucket);
        if let Some(host) = variable("STORAGE_EMULATOR_HOST") {
            let url = if host.contains("://") { host } else { format!("http://{host}") };
            check_endpoint("STORAGE_EMULATOR_HOST", &url)?;
            builder = builder.with_base_url(url.trim_end_matches('/'));
        }
        let in_home = || Some(std::env::home_dir()?.join(".config/gcloud"));
        let folder = variable("CLOUDSDK_CONFIG").map(PathBuf::from).or_else(in_home);
        let login = folder.map(|folder| folder.join("application_default_credentials.json"));
        if let Some(login) = login.filter(|login| login.is_file())
            && builder.get_config_value(&GoogleKey::ApplicationCredentials).is_none()
        {
            builder = builder.with_application_credentials(login.to_string_lossy());
        }
        let builder = builder.with_client_options(ClientOptions::new());
        Ok(Self(builder.with_retry(no_retries()).with_http_connector(Connector(web))))
    }
}

impl Cloud for Google {
    fn has_credentials(&self) -> bool {
        !is_set("GOOGLE_SKIP_SIGNATURE")
            && GOOGLE_CREDENTIALS.iter().any(|key| self.0.get_config_value(key).is_some())
    }

    fn may_ask_machine(&self) -> bool {
        !is_set("GOOGLE_SKIP_SIGNATURE") && !is_set("NO_GCE_CHECK")
    }

    fn store(&self, is_signed: bool, _: Option<&str>) -> Fetched<Box<dyn ObjectStore>> {
        let mut builder = self.0.clone().with_skip_signature(!is_signed);
        if !is_signed {
            // It is not sent, and keeps the library from reading a file that may be broken.
            builder = builder.with_bearer_token("");
        }
        // The library's message may quote the file.
        let unusable =
            |_| error!(InvalidInput, "Google's credentials are unusable; {GOOGLE_ACCESS}");
        Ok(Box::new(builder.build().map_err(unusable)?))
    }
}
