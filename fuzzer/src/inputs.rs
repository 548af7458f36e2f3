//! Finds and reads input files, and knows the form that an input has in one.

use std::borrow::Cow;
use std::ffi::{OsStr, OsString};
use std::fmt::{self, Display};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use forksrv::{MAX_INPUT_LEN, Target};
use tracing::warn;
use walkdir::{DirEntry, WalkDir};

use crate::{text, transcript};

/// A byte takes up to four characters, and there may be comments.
const MAX_TRANSCRIPT_LEN: usize = 5 * MAX_INPUT_LEN;

/// What a target's inputs are, which decides how files hold them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Form {
    /// Bytes, kept as they are.
    #[default]
    Plain,
    /// A daemon's messages. In memory they are joined by separators; on disk several are a transcript.
    Conversation,
}

impl Form {
    pub fn of(target: &Target) -> Self {
        if target.listen.is_some() { Self::Conversation } else { Self::Plain }
    }

    /// The input that a file with this content holds. `name` is for the error.
    pub fn in_memory(self, content: Vec<u8>, name: impl Display) -> Result<Vec<u8>> {
        if self == Self::Plain || !transcript::is_transcript(&content) {
            return Ok(content);
        }
        transcript::parse(&content).map_err(|(line, fault)| anyhow!("{name}:{line}: {fault}"))
    }

    /// The content of a file that holds `input`.
    pub fn on_disk(self, input: &[u8]) -> Cow<'_, [u8]> {
        match self {
            Self::Plain => input.into(),
            Self::Conversation => transcript::render(input),
        }
    }
}

/// The regular files at or below `root`, by name. Hidden folders and the folder `except` are left out.
pub fn list(root: &Path, except: &Path) -> Result<Vec<PathBuf>> {
    let unreadable =
        || format!("cannot read {}; give -i a file or a folder of input files", text::path(root));
    let kind = root.metadata().with_context(unreadable)?;
    ensure!(kind.is_file() || kind.is_dir(), unreadable());
    if kind.is_dir() {
        root.read_dir().with_context(unreadable)?;
    }

    let except = except.canonicalize().ok();
    let is_left_out = |entry: &DirEntry| {
        let hidden = entry.file_name().as_encoded_bytes().starts_with(b".");
        entry.depth() > 0
            && entry.file_type().is_dir()
            && (hidden || except.is_some() && entry.path().canonicalize().ok() == except)
    };
    // Within a folder this is the order of the names, which are slow to pick out of their paths.
    let by_name = |a: &DirEntry, b: &DirEntry| a.path().as_os_str().cmp(b.path().as_os_str());
    let walk = WalkDir::new(root).follow_links(true).sort_by(by_name);
    let mut files = Vec::new();
    for entry in walk.into_iter().filter_entry(|entry| !is_left_out(entry)) {
        match entry {
            Ok(entry) if entry.file_type().is_file() => files.push(entry.into_path()),
            Ok(_) => {}
            Err(error) => warn!("skipping an input: {}", text::printable(error.to_string().as_bytes())),
        }
    }
    Ok(files)
}

/// The first `max_len` bytes of the input in a file, with a warning if there are more.
pub fn read(path: &Path, max_len: usize, form: Form) -> Result<Vec<u8>> {
    let name = fmt::from_fn(|formatter| formatter.write_str(&text::path(path)));
    let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
    // Pipes, devices and the files of /proc all claim to be empty.
    let len = file.metadata().ok().map(|status| status.len() as usize).filter(|&len| len > 0);
    load(file, len, &name, max_len, form)
}

/// The first `max_len` bytes of the input in a stream, with a warning if there are more.
pub fn read_from(stream: impl Read, name: &str, max_len: usize, form: Form) -> Result<Vec<u8>> {
    load(stream, None, &name, max_len, form)
}

/// Knowing `len` spares a corpus of small files half of its reads, and large files their copying.
fn load(
    mut stream: impl Read,
    len: Option<usize>,
    name: &dyn Display,
    max_len: usize,
    form: Form,
) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let mut read_past = |limit: usize, bytes: &mut Vec<u8>| {
        let more = len.unwrap_or(usize::MAX).min(limit + 1).saturating_sub(bytes.len());
        // With less room to spare, the first read would be for a few bytes only.
        bytes.reserve_exact(len.map_or(0, |_| more + 32));
        stream.by_ref().take(more as u64).read_to_end(bytes).with_context(|| format!("cannot read {name}"))
    };
    read_past(max_len.max(transcript::HEADER_REACH), &mut bytes)?;
    if form == Form::Conversation && transcript::is_transcript(&bytes) {
        let too_long = || format!("{name} is longer than any conversation can be; split it");
        ensure!(len.is_none_or(|len| len <= MAX_TRANSCRIPT_LEN), too_long());
        read_past(MAX_TRANSCRIPT_LEN, &mut bytes)?;
        ensure!(bytes.len() <= MAX_TRANSCRIPT_LEN, too_long());
    }
    let mut input = form.in_memory(bytes, name)?;
    if input.len() > max_len {
        warn!("using only the first {max_len} bytes of {name}");
        input.truncate(max_len);
    }
    Ok(input)
}

/// Whether `extension` is short and harmless in a file name.
pub fn is_plain_extension(extension: &OsStr) -> bool {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"._+-".contains(byte);
    (1..=16).contains(&extension.len()) && extension.as_encoded_bytes().iter().all(is_plain)
}

/// The extension that all of `files` have, if they agree.
pub fn common_extension(files: &[PathBuf]) -> Option<OsString> {
    let extension = files.first()?.extension().filter(|extension| is_plain_extension(extension))?;
    files.iter().all(|file| file.extension() == Some(extension)).then(|| extension.to_owned())
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn listing_descends_but_leaves_out_hidden_folders_the_output_and_link_loops() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        for file in ["b", "a/deep/c", ".git/d", "out/default/e"] {
            fs::create_dir_all(root.join(file).parent().unwrap()).unwrap();
            fs::write(root.join(file), "x").unwrap();
        }
        std::os::unix::fs::symlink(root, root.join("a/loop")).unwrap();
        assert_eq!(list(root, &root.join("out")).unwrap(), [root.join("a/deep/c"), root.join("b")]);
        assert_eq!(list(&root.join("b"), &root.join("out")).unwrap(), [root.join("b")]);
        assert!(list(&root.join("missing"), root).is_err());
    }

    #[test]
    fn a_transcript_is_decoded_for_a_daemon_alone_and_cut_only_after_that() {
        let file = format!("ptfuzz conversation\n\"{}\"\n", r"\x41".repeat(2000));
        let read = |max_len, form| read_from(file.as_bytes(), "file", max_len, form).unwrap();
        assert_eq!(read(3, Form::Conversation), b"AAA");
        assert_eq!(read(MAX_INPUT_LEN, Form::Plain), file.as_bytes());
        assert_eq!(*Form::Plain.on_disk(&forksrv::conversation::SEPARATOR), forksrv::conversation::SEPARATOR);
    }

    #[test]
    fn a_file_gives_what_a_stream_with_its_bytes_does() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let transcript = format!("ptfuzz conversation\n\"{}\"\n", "ab".repeat(5000));
        for content in ["", "a", &transcript] {
            fs::write(&file, content).unwrap();
            for (max_len, form) in
                [1, 5000, 1 << 20].into_iter().flat_map(|len| [(len, Form::Plain), (len, Form::Conversation)])
            {
                let streamed = read_from(content.as_bytes(), "stream", max_len, form).unwrap();
                assert_eq!(read(file.path(), max_len, form).unwrap(), streamed);
            }
        }
        assert_eq!(read("/dev/zero".as_ref(), 3, Form::Plain).unwrap(), [0; 3]);
    }

    #[test]
    fn an_extension_is_common_only_if_all_have_it() {
        let of = |names: &[&str]| common_extension(&names.iter().map(PathBuf::from).collect::<Vec<_>>());
        assert_eq!(of(&["a.png", "d/b.png"]), Some("png".into()));
        assert_eq!(of(&["a.png", "b.gif"]), None);
        assert_eq!(of(&["a.$(x)"]), None);
        assert_eq!(of(&[]), None);
    }
}
