//! Where a store is and how to get in, from its URL and the environment.

use std::ffi::OsStr;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::azure::{AzureConfigKey, MicrosoftAzureBuilder};
use object_store::gcp::{GoogleCloudStorageBuilder, GoogleConfigKey};
use object_store::local::LocalFileSystem;
use object_store::prefix::PrefixStore;
use object_store::{ObjectStore, RetryConfig};

use super::secrets;
use crate::text;

const FORMS: &str = "expected s3://BUCKET/PREFIX, gs://BUCKET/PREFIX, az://CONTAINER/PREFIX or a folder";
const MAX_MESSAGE: usize = 400;

/// It has no `Debug`, since it holds credentials.
#[derive(Clone)]
pub struct Address {
    /// Without user info and query.
    pub shown: String,
    place: Place,
    /// As `object_store` names them. Later ones win.
    settings: Vec<(String, String)>,
}

#[derive(Clone)]
enum Place {
    Folder(PathBuf),
    Cloud { cloud: Cloud, bucket: String, prefix: object_store::path::Path },
}

#[derive(Clone, Copy, PartialEq)]
enum Cloud {
    Amazon,
    Google,
    Azure,
}

impl Cloud {
    fn variable_prefix(self) -> &'static str {
        match self {
            Self::Amazon => "AWS_",
            Self::Google => "GOOGLE_",
            Self::Azure => "AZURE_",
        }
    }

    fn knows(self, setting: &str) -> bool {
        match self {
            Self::Amazon => setting.parse::<AmazonS3ConfigKey>().is_ok(),
            Self::Google => setting.parse::<GoogleConfigKey>().is_ok(),
            Self::Azure => setting.parse::<AzureConfigKey>().is_ok(),
        }
    }
}

impl Address {
    /// Reads a URL from the command line, and wipes the credentials there and in the environment.
    /// The process must not have started a thread yet.
    pub fn take(url: &OsStr) -> Result<Self> {
        let variables = secrets::take_variables();
        if !is_url(url) {
            let is_mistyped = ["s3:", "gs:", "az:", "file:"]
                .iter()
                .any(|it| url.as_encoded_bytes().starts_with(it.as_bytes()));
            ensure!(!is_mistyped, "the store's URL lacks a slash; {FORMS}");
            return Self::folder(url.into());
        }
        secrets::mask_arguments(url, &mask(url.as_encoded_bytes()));
        Self::parse(url.to_str().context("the store's URL is not valid UTF-8")?, variables)
    }

    fn folder(path: PathBuf) -> Result<Self> {
        let absolute = std::path::absolute(&path).context(FORMS)?;
        ensure!(!path.is_file(), "{} is a file; {FORMS}", text::path(&path));
        Ok(Self { shown: text::path(path), place: Place::Folder(absolute), settings: Vec::new() })
    }

    /// No error repeats a part of `url`, as a mistake may have put a secret anywhere in it.
    fn parse(url: &str, variables: Vec<(String, String)>) -> Result<Self> {
        let (scheme, _) = url.split_once("://").context(FORMS)?;
        let cloud = match scheme {
            "s3" => Cloud::Amazon,
            "gs" => Cloud::Google,
            "az" => Cloud::Azure,
            "file" => {
                let path = url::Url::parse(url).ok().and_then(|url| url.to_file_path().ok());
                return Self::folder(path.context("a file URL has three slashes, as in file:///mnt/fleet")?);
            }
            _ => bail!("the store's URL is of an unknown kind; {FORMS}"),
        };
        let [user, query] = private_parts(url.as_bytes());
        let public = url[user.end..query.start].trim_start_matches('@').trim_end_matches(['?', '/']);
        let (bucket, prefix) = public.split_once('/').unwrap_or((public, ""));
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        ensure!(
            !bucket.is_empty() && bucket.bytes().all(is_plain),
            "the store's URL names no bucket; {FORMS}"
        );
        let prefix = object_store::path::Path::from_url_path(prefix)
            .map_err(|_| anyhow!("the prefix in the store's URL has an empty or odd part"))?;

        let variables = variables.into_iter().filter(|(name, _)| name.starts_with(cloud.variable_prefix()));
        let mut settings: Vec<_> = variables.map(|(name, value)| (name.to_lowercase(), value)).collect();
        settings.retain(|(name, value)| cloud.knows(name) && !value.is_empty());
        // A session token belongs to the key that came with it.
        settings.retain(|(name, _)| user.is_empty() || !name.ends_with("token"));
        settings.extend(settings_in(cloud, &url[user], &url[query])?);
        let shown = text::path(format!("{scheme}://{public}"));
        Ok(Self { shown, place: Place::Cloud { cloud, bucket: bucket.into(), prefix }, settings })
    }

    /// The store's root, if it is a folder.
    pub fn as_folder(&self) -> Option<&PathBuf> {
        match &self.place {
            Place::Folder(path) => Some(path),
            Place::Cloud { .. } => None,
        }
    }

    /// Makes a client, without a request yet.
    pub fn open(&self) -> Result<Arc<dyn ObjectStore>> {
        let opened = match &self.place {
            Place::Folder(path) => object_store::path::Path::from_absolute_path(resolve(path))
                .map(|root| Arc::new(PrefixStore::new(LocalFileSystem::new().with_fsync(true), root)) as _)
                .map_err(object_store::Error::from),
            Place::Cloud { cloud, bucket, prefix } => self
                .client(*cloud, bucket)
                .map(|client| Arc::new(PrefixStore::new(client, prefix.clone())) as _),
        };
        opened.map_err(|error| anyhow!("cannot use {}: {}", self.shown, self.explain(&error)))
    }

    fn client(&self, cloud: Cloud, bucket: &str) -> object_store::Result<Box<dyn ObjectStore>> {
        #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with cc alone")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        // The caller tries again too, with fresher work.
        let retry =
            RetryConfig { max_retries: 2, retry_timeout: Duration::from_secs(10), ..Default::default() };
        // Whoever names an http:// endpoint means it.
        let is_plain = self.settings.iter().any(|(_, value)| value.starts_with("http://"));
        let settings = is_plain.then(|| ("allow_http".into(), "true".into())).into_iter();
        let settings = settings.chain(self.settings.iter().cloned());
        macro_rules! build {
            ($builder:expr) => {{
                let mut builder = $builder.with_retry(retry);
                for (name, value) in settings {
                    builder = builder.with_config(name.parse()?, value);
                }
                Box::new(builder.build()?)
            }};
        }
        Ok(match cloud {
            Cloud::Amazon => build!(AmazonS3Builder::new().with_url(format!("s3://{bucket}"))),
            Cloud::Google => build!(GoogleCloudStorageBuilder::new().with_url(format!("gs://{bucket}"))),
            Cloud::Azure => build!(MicrosoftAzureBuilder::new().with_url(format!("az://{bucket}"))),
        })
    }

    /// One printable line with no credentials, from an error that may quote the request and the server's answer.
    pub fn explain(&self, error: &(dyn std::error::Error + 'static)) -> String {
        let whole = error.to_string();
        // An answer in XML or JSON may repeat the request's headers, so only its code is kept.
        let mut message = whole.split(['<', '{', '\n']).next().unwrap_or_default().to_owned();
        let code = whole.split_once("<Code>").and_then(|(_, rest)| rest.split('<').next());
        let cause = std::iter::successors(Some(error), |error| error.source()).last();
        let cause = cause.filter(|cause| cause.is::<std::io::Error>()).map(ToString::to_string);
        if let Some(detail) = code.or(cause.as_deref()).filter(|detail| !message.contains(detail)) {
            message = format!("{}: {detail}", message.trim_end_matches([' ', ':']));
        }
        let is_secret = |name: &str| ["key", "secret", "token"].iter().any(|word| name.contains(word));
        for (_, value) in self.settings.iter().filter(|(name, value)| is_secret(name) && !value.is_empty()) {
            message = message.replace(value, "***");
        }
        let words = message.split(' ').map(|word| {
            let mut masked = mask(word.as_bytes());
            masked.dedup_by(|a, b| (*a, *b) == (b'*', b'*'));
            masked
        });
        let line = words.collect::<Vec<_>>().join(&b' ');
        text::printable(&line[..line.len().min(MAX_MESSAGE)])
    }
}

/// `path` without `..`, which a store's paths cannot hold. Its last parts need not exist.
fn resolve(path: &std::path::Path) -> PathBuf {
    let resolved =
        |base: &std::path::Path| Some(base.canonicalize().ok()?.join(path.strip_prefix(base).ok()?));
    path.ancestors().find_map(resolved).unwrap_or_else(|| path.into())
}

/// Whether a word names a store and not a folder.
pub fn is_url(word: &OsStr) -> bool {
    memchr::memmem::find(word.as_encoded_bytes(), b"://").is_some()
}

/// Where a URL has its user info and its query. People paste secret keys with a raw `/`, which a strict parser
/// would take for the start of the path.
fn private_parts(url: &[u8]) -> [Range<usize>; 2] {
    let find =
        |from: usize, wanted: &[u8]| Some(from + url[from..].iter().position(|it| wanted.contains(it))?);
    let Some(start) = memchr::memmem::find(url, b"://").map(|at| at + 3) else { return [0..0, 0..0] };
    let has_user = find(start, b":@/?").is_some_and(|at| b":@".contains(&url[at]));
    let user_end = find(start, b"@").filter(|_| has_user).unwrap_or(start);
    [start..user_end, find(user_end, b"?").map_or(url.len(), |at| at + 1)..url.len()]
}

fn mask(url: &[u8]) -> Vec<u8> {
    let mut masked = url.to_vec();
    private_parts(url).into_iter().for_each(|part| masked[part].fill(b'*'));
    masked
}

fn settings_in(cloud: Cloud, user: &str, query: &str) -> Result<Vec<(String, String)>> {
    let decode = |text: &str| percent_encoding::percent_decode_str(text).decode_utf8_lossy().into_owned();
    let mut settings = Vec::new();
    if !user.is_empty() {
        let names = match cloud {
            Cloud::Amazon => ["access_key_id", "secret_access_key"],
            Cloud::Azure => ["account_name", "account_key"],
            Cloud::Google => bail!("a gs:// URL has no user; set GOOGLE_APPLICATION_CREDENTIALS"),
        };
        let (name, secret) = user.split_once(':').context("expected NAME:KEY before the URL's @")?;
        settings.extend(names.map(String::from).into_iter().zip([name, secret].map(decode)));
    }
    if cloud == Cloud::Azure && query.split('&').any(|pair| pair.starts_with("sig=")) {
        settings.push(("sas_token".into(), query.into()));
        return Ok(settings);
    }
    for (index, pair) in query.split('&').filter(|pair| !pair.is_empty()).enumerate() {
        let (name, value) =
            pair.split_once('=').filter(|(name, _)| cloud.knows(name)).with_context(|| {
                format!(
                    "part {} of the URL's query is no setting of the store, such as region=NAME",
                    index + 1
                )
            })?;
        settings.push((name.into(), decode(value)));
    }
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(url: &str) -> Result<(String, String)> {
        let variables = [("AWS_REGION", "here"), ("AWS_PAGER", "less"), ("AZURE_STORAGE_ACCOUNT_NAME", "me")];
        let address = Address::parse(url, variables.map(|(name, value)| (name.into(), value.into())).into())?;
        let settings: Vec<_> =
            address.settings.iter().map(|(name, value)| format!("{name}={value}")).collect();
        Ok((address.shown, settings.join(" ")))
    }

    #[test]
    fn settings_come_from_the_environment_and_then_the_url() {
        for (url, shown, settings) in [
            ("s3://b/p@q/", "s3://b/p@q", "aws_region=here"),
            (
                "s3://K:a/b+%40@b?region=x",
                "s3://b",
                "aws_region=here access_key_id=K secret_access_key=a/b+@ region=x",
            ),
            ("gs://b/p?service_account=a@b.json", "gs://b/p", "service_account=a@b.json"),
            ("az://c/p?sv=1&sig=a%2B", "az://c/p", "azure_storage_account_name=me sas_token=sv=1&sig=a%2B"),
            ("file:///mnt/a%20b", "/mnt/a b", ""),
        ] {
            assert_eq!(parse(url).unwrap(), (shown.into(), settings.into()));
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_being_repeated() {
        for url in [
            "ftp://a:SECRET@b",
            "s3://SECRET@b",
            "s3://a:SECRET",
            "s3://a:b@SECRET@c",
            "s3://b?SECRET=1",
            "s3://b/SECRET//p",
            "gs://a:SECRET@b",
            "file://SECRET/a",
            "s3://",
        ] {
            assert!(!format!("{:#}", parse(url).unwrap_err()).contains("SECRET"), "{url}");
        }
    }

    #[test]
    fn errors_lose_their_credentials() {
        let address = Address::parse("s3://NAME:SECRET@b", Vec::new()).unwrap();
        let answer = "<Error><Code>Denied\x1b</Code><Request>x-amz-security-token:TOKEN</Request>";
        let error = std::fmt::Error;
        assert_eq!(address.explain(&error), error.to_string());
        let error = anyhow!("GET http://u:WORD@h/p?sig=SIG as NAME with SECRET: {answer}");
        let line = address.explain(error.as_ref());
        assert!(
            line.starts_with("GET http://*@h/p?* as * with *: Denied") && !line.contains('\x1b'),
            "{line}"
        );
        assert!(!line.contains("TOKEN"));
    }
}
