//! The append-only log through which all processes that trace one program agree on its slots.
//!
//! The order of the records alone decides the slots. A writer takes the lock, reads what others have appended since
//! its last visit, and appends only if its edge or module is still missing.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, Instant};

use super::{Record, create_private, mark_used};

pub const LOG_FILE: &str = "log";
/// The lock is held for microseconds, unless its holder was suspended at that moment.
const LOCK_PATIENCE: Duration = Duration::from_secs(10);
const LOCK_POLL: Duration = Duration::from_micros(100);
const CHECKSUM_LEN: usize = size_of::<u64>();
/// Longer than any record. A log is read in parts of this size, whatever the file's length.
const READ_LEN: usize = 16 << 10;

/// An open log, and how far this process has read it.
pub struct Log {
    file: File,
    /// A shared lock on the log's folder keeps eviction away.
    _in_use: Option<File>,
    end: u64,
    last_checksum: u64,
    buffer: Vec<u8>,
}

impl Log {
    pub fn open(folder: &Path) -> io::Result<Self> {
        // The folder can be evicted between its creation and the lock, after which it is the newest and safe.
        Self::try_open(folder).or_else(|_| Self::try_open(folder))
    }

    fn try_open(folder: &Path) -> io::Result<Self> {
        create_private(folder)?;
        let in_use = File::open(folder)?;
        wait_for(|| in_use.try_lock_shared())?;
        mark_used(&in_use);
        let path = folder.join(LOG_FILE);
        let writable = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        // A read-only cache still gives the slots that it holds.
        let file = writable.or_else(|error| File::open(&path).map_err(|_| error))?;
        Ok(Self::new(file, Some(in_use)))
    }

    /// A log outside the cache.
    pub fn open_file(path: &Path) -> io::Result<Self> {
        Ok(Self::new(File::options().read(true).write(true).open(path)?, None))
    }

    fn new(file: File, _in_use: Option<File>) -> Self {
        Self { file, _in_use, end: 0, last_checksum: 0, buffer: vec![0; READ_LEN] }
    }

    /// Runs `update` while no other process can append. After an error the log must not be used again.
    pub fn locked(&mut self, update: impl FnOnce(&mut Self) -> io::Result<()>) -> io::Result<()> {
        wait_for(|| self.file.try_lock())?;
        let result = update(self);
        self.file.unlock().and(result)
    }

    /// Passes on the records that are new to this process, and cuts off a torn or damaged tail. Needs the lock.
    pub fn catch_up(&mut self, mut apply: impl FnMut(Record)) -> io::Result<()> {
        loop {
            // Reading the last checksum again shows whether this is still the log that was read so far.
            let overlap = if self.end == 0 { 0 } else { CHECKSUM_LEN };
            let len = self.file.read_at(&mut self.buffer, self.end - overlap as u64)?;
            let Some(mut unread) =
                self.buffer[..len].strip_prefix(&self.last_checksum.to_le_bytes()[..overlap])
            else {
                return Err(io::Error::other("the log of run-time edges was damaged while in use"));
            };
            let start = self.end;
            while let Some((record, len, checksum)) = Record::decode(unread, self.last_checksum) {
                apply(record);
                unread = &unread[len..];
                self.end += len as u64;
                self.last_checksum = checksum;
            }
            if self.end == start {
                return if unread.is_empty() { Ok(()) } else { self.file.set_len(self.end) };
            }
        }
    }

    /// Needs the lock, and [`Self::catch_up`] under it.
    pub fn append(&mut self, record: &Record) -> io::Result<()> {
        let (bytes, checksum) = record.encode(self.last_checksum);
        self.file.write_all_at(&bytes, self.end)?;
        self.end += bytes.len() as u64;
        self.last_checksum = checksum;
        Ok(())
    }
}

fn wait_for(try_lock: impl Fn() -> Result<(), TryLockError>) -> io::Result<()> {
    let start = Instant::now();
    loop {
        match try_lock() {
            Err(TryLockError::WouldBlock) if start.elapsed() < LOCK_PATIENCE => std::thread::sleep(LOCK_POLL),
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("a stalled process holds its lock"));
            }
            result => return result.map_err(io::Error::from),
        }
    }
}
