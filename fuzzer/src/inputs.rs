//! Finds and reads the input files that the user names.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tracing::warn;
use walkdir::{DirEntry, WalkDir};

use crate::text;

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
    let walk = WalkDir::new(root).follow_links(true).sort_by_file_name();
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

/// The first `max_len` bytes of a file, with a warning if there are more.
pub fn read(path: &Path, max_len: usize) -> Result<Vec<u8>> {
    let name = text::path(path);
    let file = File::open(path).with_context(|| format!("cannot read {name}"))?;
    read_from(file, &name, max_len)
}

/// The first `max_len` bytes of a stream, with a warning if there are more.
pub fn read_from(stream: impl Read, name: &str, max_len: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    stream.take(max_len as u64 + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
    if bytes.len() > max_len {
        warn!("using only the first {max_len} bytes of {name}");
        bytes.truncate(max_len);
    }
    Ok(bytes)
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
    fn an_extension_is_common_only_if_all_have_it() {
        let of = |names: &[&str]| common_extension(&names.iter().map(PathBuf::from).collect::<Vec<_>>());
        assert_eq!(of(&["a.png", "d/b.png"]), Some("png".into()));
        assert_eq!(of(&["a.png", "b.gif"]), None);
        assert_eq!(of(&["a.$(x)"]), None);
        assert_eq!(of(&[]), None);
    }
}
