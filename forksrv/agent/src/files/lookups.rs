//! What paths have led to in earlier runs.
//!
//! Many programs look for their locale, time zone, user records or plug-ins only after they have opened their
//! input, and so in every run. Each run starts with the same files, so the answers are the same until it changes
//! one. A missing path is then refused without the kernel, and a file is opened by copying a descriptor.

use arrayvec::ArrayVec;
use linux_raw_sys::errno::ENOENT;
use linux_raw_sys::general::*;

use super::descriptors::{LAST_SPARE, hidden_copy};
use super::{file_status, status_buffer};
use crate::calls::Call;
use crate::machine::kernel::{Reply, Stop, error};
use crate::machine::user;
use crate::{Agent, memory};

const MAX_ANSWERS: usize = 128;
const MAX_FILES: usize = 32;
const MAX_PATH: usize = 96;
/// A program that has made the kept files useless so often would go on doing so.
const MAX_PURGES: u32 = 8;

/// The flags of `open` with which it changes nothing.
const READING: u32 = O_CLOEXEC | O_LARGEFILE | O_NOCTTY | O_NOFOLLOW | O_NONBLOCK | O_DIRECTORY | O_PATH;

#[derive(PartialEq)]
struct Question {
    call: u32,
    flags: u32,
    /// The kept directory that a relative path starts from.
    start: Option<usize>,
    path: ArrayVec<u8, MAX_PATH>,
}

struct KeptFile {
    /// Hidden. It shares its offset with its copies.
    fd: u64,
    status: stat,
}

/// What this worker has learnt.
#[derive(Default)]
pub struct Lookups {
    /// Each with its place among the files, or `None` if the path is missing.
    answers: ArrayVec<(Question, Option<usize>), MAX_ANSWERS>,
    files: ArrayVec<KeptFile, MAX_FILES>,
    purges: u32,
}

/// What the current run has to do with that.
#[derive(Clone, Default)]
pub struct Loans {
    /// Its descriptors that are copies of kept files, and the places of those.
    open: ArrayVec<(i32, usize), 8>,
    has_changed_files: bool,
}

impl Loans {
    pub fn closed(&mut self, fd: i32) {
        self.open.retain(|loan| loan.0 != fd);
    }

    fn file_behind(&self, fd: i32) -> Option<usize> {
        self.open.iter().find(|loan| loan.0 == fd).map(|loan| loan.1)
    }
}

impl Agent {
    /// Answers `call`, which looks up `path`, from an earlier run or else by `ask`.
    pub fn look_up(&mut self, call: &Call, path: &[u8], ask: impl FnOnce(&Self) -> Reply) -> Reply {
        if path.ends_with(b"/fd") || path.ends_with(b"/fd/") {
            // A list of descriptors must not tell how many runs there have been.
            self.purge_kept_files();
        }
        let Some(question) = self.question(call, path) else { return ask(self) };
        match self.lookups.answers.iter().find(|known| known.0 == question).map(|known| known.1) {
            Some(None) => error(ENOENT),
            Some(Some(file)) => self.lend(file, question.flags).unwrap_or_else(|| ask(self)),
            None => {
                let reply = ask(self);
                self.remember(question, reply);
                reply
            }
        }
    }

    /// `None` if the answer may differ from run to run.
    fn question(&self, call: &Call, path: &[u8]) -> Option<Question> {
        let [a, b, c, d, ..] = call.args.map(|arg| arg as u32);
        let (directory, flags) = match call.number {
            __NR_open if b & !READING == O_RDONLY => (None, b),
            __NR_openat if c & !READING == O_RDONLY => (Some(a), c),
            __NR_newfstatat => (Some(a), d),
            __NR_stat | __NR_lstat | __NR_access | __NR_readlink | __NR_connect => (None, 0),
            _ => return None,
        };
        let loans = &self.process.loans;
        // Only a run that will be undone is sure to be one process, whose every change the agent has seen.
        let is_settled = memory::is_tracking()
            && self.settings.has_namespaces
            && !loans.has_changed_files
            && !self.process.input.is_real()
            && !path.split(|&byte| byte == b'/').any(|name| matches!(name, b"proc" | b"sys" | b"dev"));
        let start = match path.first().filter(|_| is_settled)? {
            b'/' => None,
            _ => Some(loans.file_behind(directory? as i32)?),
        };
        Some(Question { call: call.number, flags, start, path: path.try_into().ok()? })
    }

    fn remember(&mut self, question: Question, reply: Reply) {
        let answer = match reply {
            _ if self.lookups.answers.is_full() => None,
            Err(Stop::Errno(ENOENT)) => Some(None),
            Ok(fd) if matches!(question.call, __NR_open | __NR_openat) => {
                self.keep(fd, question.flags).map(Some)
            }
            _ => None,
        };
        self.lookups.answers.extend(answer.map(|answer| (question, answer)));
    }

    /// Keeps the file that has just been opened as `fd`, and gives its place.
    fn keep(&mut self, fd: u64, flags: u32) -> Option<usize> {
        let (Lookups { files, purges, .. }, loans) = (&mut self.lookups, &mut self.process.loans);
        if files.is_full() || loans.open.is_full() || *purges >= MAX_PURGES || fd > LAST_SPARE {
            return None;
        }
        let status = file_status(fd as i32)?;
        // The kernel's own files, to which a link may have led, have no blocks.
        let holds_data = status.st_mode & S_IFMT == S_IFREG && status.st_blocks > 0;
        let copy = (holds_data || flags & O_PATH != 0).then(|| hidden_copy(fd).ok())??;
        if copy > LAST_SPARE {
            let _ = syscall!(__NR_close, copy);
            return None;
        }
        loans.open.push((fd as i32, files.len()));
        files.push(KeptFile { fd: copy, status });
        Some(files.len() - 1)
    }

    /// A new descriptor for a kept file, unless the run is using its offset already.
    fn lend(&mut self, file: usize, flags: u32) -> Option<Reply> {
        let (kept, loans) = (self.lookups.files[file].fd, &mut self.process.loans);
        let has_offset = flags & O_PATH == 0;
        if loans.open.is_full() || has_offset && loans.open.iter().any(|loan| loan.1 == file) {
            return None;
        }
        if has_offset {
            syscall!(__NR_lseek, kept, 0, SEEK_SET).ok()?;
        }
        let command = if flags & O_CLOEXEC != 0 { F_DUPFD_CLOEXEC } else { F_DUPFD };
        Some(syscall!(__NR_fcntl, kept, command, 0).inspect(|&fd| loans.open.push((fd as i32, file))))
    }

    /// Answers `fstat` for a kept file.
    pub fn serve_status(&self, call: &Call) -> Option<Reply> {
        let file = self.process.loans.file_behind(call.args[0] as i32).filter(|_| memory::is_tracking())?;
        Some(
            user::write(status_buffer(call)?, &self.lookups.files[file].status)
                .map(|()| 0)
                .map_err(Stop::from),
        )
    }

    /// Called before the kernel uses `fd`. A lock, a flag or a copy would outlast the loan of a kept file.
    pub fn before_using_loan(&mut self, call: &Call, fd: i32) {
        let only_reads = matches!(
            call.number,
            __NR_read
                | __NR_pread64
                | __NR_readv
                | __NR_lseek
                | __NR_mmap
                | __NR_fadvise64
                | __NR_newfstatat
                | __NR_statx
                | __NR_fstatfs
                | __NR_readlinkat
        );
        if !only_reads && self.process.loans.file_behind(fd).is_some() {
            self.purge_kept_files();
        }
    }

    /// Called before the run changes a file. Undoing that may put another file in its place.
    pub fn before_changing_files(&mut self) {
        self.process.loans.has_changed_files = true;
        self.purge_kept_files();
    }

    fn purge_kept_files(&mut self) {
        let Lookups { answers, files, purges } = &mut self.lookups;
        if files.is_empty() {
            return;
        }
        for file in files.drain(..) {
            let _ = syscall!(__NR_close, file.fd);
        }
        answers.retain(|(question, answer)| question.start.is_none() && answer.is_none());
        *purges += 1;
        self.process.loans.open.clear();
    }
}
