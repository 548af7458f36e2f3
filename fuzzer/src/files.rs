//! Files that others read while we write them, or write while we read them.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// Readers see the old content of `path` or the new, never a part, even after a power cut.
pub fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    replace_through(&path.with_file_name(format!(".{:016x}", rand::random::<u64>())), path, content, true)
}

/// The same by way of the name `temporary`, which is ours alone. Only `durable` waits for the disk.
pub fn replace_through(temporary: &Path, path: &Path, content: &[u8], durable: bool) -> io::Result<()> {
    let write = || {
        let mut file = File::create(temporary)?;
        file.write_all(content)?;
        if durable {
            file.sync_data()?;
        }
        fs::rename(temporary, path)
    };
    write().inspect_err(|_| _ = fs::remove_file(temporary))
}

/// Up to `limit` bytes of a regular file, and its whole length. Any other kind of file is an error.
pub fn read_start(path: &Path, limit: usize) -> io::Result<(Vec<u8>, u64)> {
    // A FIFO must not hold us up.
    let file = File::options().read(true).custom_flags(nix::libc::O_NONBLOCK).open(path)?;
    let status = file.metadata()?;
    if !status.is_file() {
        return Err(io::Error::other("not a regular file"));
    }
    let mut bytes = Vec::with_capacity(limit.min(status.len() as usize));
    file.take(limit as u64).read_to_end(&mut bytes)?;
    Ok((bytes, status.len()))
}
