//! The edges of an untouched program, found by single-stepping it. Shares no code with the tracers.

use std::collections::HashMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Stdio;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::coverage::{Edges, Place};
use super::run::Subject;

const LANGUAGE_RUNTIME: [&str; 5] = ["ld-linux", "libc.so", "libm.so", "libstdc++.so", "libgcc_s.so"];

/// The edges from the first system call that names the input file to the exit.
///
/// The program must have one thread, and must handle every signal that it gets.
pub fn edges(subject: &Subject, input: &[u8]) -> Edges {
    let hits = step_through(subject, input, |_, _| {});
    hits.into_iter().map(|(edge, hits)| (edge, ((hits - 1) % 255 + 1) as u8)).collect()
}

/// Shows `watch` the process before each instruction in covered code over the same stretch, and counts the edges.
pub fn step_through(
    subject: &Subject,
    input: &[u8],
    watch: impl FnMut(&Tracee, Place) + Send,
) -> HashMap<(Place, Place), u64> {
    step_from(|tracee| tracee.run_until_named(&subject.input_path()), subject, input, watch)
}

/// The same from the program's entry point, so with its start-up.
pub fn step_through_all(subject: &Subject, input: &[u8], watch: impl FnMut(&Tracee, Place) + Send) {
    step_from(Tracee::run_to_entry, subject, input, watch);
}

fn step_from(
    run_to_start: impl FnOnce(&Tracee) + Send,
    subject: &Subject,
    input: &[u8],
    watch: impl FnMut(&Tracee, Place) + Send,
) -> HashMap<(Place, Place), u64> {
    let trace = || {
        // Stepping is several times faster on one core. The thread is our own, so no test stays pinned.
        let mut core = CpuSet::new();
        core.set(sched_getcpu().unwrap()).unwrap();
        sched_setaffinity(Pid::from_raw(0), &core).unwrap();

        let tracee = Tracee::spawn(subject, input);
        run_to_start(&tracee);
        tracee.step_to_exit(watch)
    };
    std::thread::scope(|scope| scope.spawn(trace).join().unwrap())
}

pub struct Tracee {
    pub pid: Pid,
    memory: File,
}

impl Tracee {
    fn spawn(subject: &Subject, input: &[u8]) -> Self {
        let mut command = subject.native_command(input);
        command.env("LD_BIND_NOW", "1").stdout(Stdio::null());
        // SAFETY: the closure makes one system call, which is allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(ptrace::traceme()?)) };
        let pid = Pid::from_raw(command.spawn().unwrap().id() as i32);
        assert_eq!(waitpid(pid, None), Ok(WaitStatus::Stopped(pid, Signal::SIGTRAP)));
        ptrace::setoptions(pid, ptrace::Options::PTRACE_O_TRACESYSGOOD | ptrace::Options::PTRACE_O_EXITKILL)
            .unwrap();
        Self { pid, memory: File::open(format!("/proc/{pid}/mem")).unwrap() }
    }

    /// Up to `length` bytes; fewer where the mapping ends.
    pub fn read(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        let got = self.memory.read_at(&mut bytes, address).unwrap_or(0);
        bytes.truncate(got);
        bytes
    }

    fn run_to_entry(&self) {
        let vector = fs::read(format!("/proc/{}/auxv", self.pid)).unwrap();
        let words = Vec::from_iter(vector.as_chunks().0.iter().copied().map(u64::from_le_bytes));
        let entry = words.chunks(2).find(|pair| pair[0] == nix::libc::AT_ENTRY).unwrap()[1];
        let original = ptrace::read(self.pid, entry as _).unwrap();
        ptrace::write(self.pid, entry as _, 0xcc).unwrap();
        ptrace::cont(self.pid, None).unwrap();
        assert_eq!(waitpid(self.pid, None), Ok(WaitStatus::Stopped(self.pid, Signal::SIGTRAP)));
        ptrace::write(self.pid, entry as _, original).unwrap();
        let mut registers = ptrace::getregs(self.pid).unwrap();
        registers.rip = entry;
        ptrace::setregs(self.pid, registers).unwrap();
    }

    fn run_until_named(&self, path: &Path) {
        let name = [path.as_os_str().as_encoded_bytes(), b"\0"].concat();
        loop {
            ptrace::syscall(self.pid, None).unwrap();
            assert_eq!(waitpid(self.pid, None), Ok(WaitStatus::PtraceSyscall(self.pid)));
            let registers = ptrace::getregs(self.pid).unwrap();
            // `open` and `stat` take the path first, their `at` forms second.
            let path_argument = match registers.orig_rax as i64 {
                nix::libc::SYS_open | nix::libc::SYS_stat | nix::libc::SYS_access => registers.rdi,
                nix::libc::SYS_openat | nix::libc::SYS_newfstatat | nix::libc::SYS_statx => registers.rsi,
                _ => continue,
            };
            if self.read(path_argument, name.len()) == name {
                return;
            }
        }
    }

    fn rip(&self) -> u64 {
        ptrace::getregs(self.pid).unwrap().rip
    }

    fn step_to_exit(&self, mut watch: impl FnMut(&Self, Place)) -> HashMap<(Place, Place), u64> {
        let (mut hits, mut layout) = (HashMap::new(), Layout::of(self.pid));
        let (mut from, mut signal) = (self.rip(), None);
        loop {
            let instruction = Decoder::new(64, &self.read(from, 15), DecoderOptions::NONE).decode();
            if let Some(place) = layout.covered(from) {
                watch(self, place);
            }
            // A step that delivers a signal only enters the handler.
            let delivers = signal.is_some();
            ptrace::step(self.pid, signal).unwrap();
            signal = match waitpid(self.pid, None).unwrap() {
                WaitStatus::Exited(..) => return hits,
                WaitStatus::Stopped(_, signal) => Some(signal).filter(|signal| *signal != Signal::SIGTRAP),
                other => panic!("the sample must exit, not {other:?}"),
            };
            let to = self.rip();
            let executed = !delivers && signal.is_none();
            if instruction.mnemonic() == Mnemonic::Syscall {
                layout = Layout::of(self.pid);
            } else if executed
                && makes_edge(&instruction)
                && let Some(edge) = layout.covered(from).zip(layout.covered(to))
            {
                *hits.entry(edge).or_default() += 1;
            }
            from = to;
        }
    }
}

fn makes_edge(instruction: &Instruction) -> bool {
    use FlowControl::{ConditionalBranch, IndirectBranch, IndirectCall, Return};
    matches!(instruction.flow_control(), ConditionalBranch | IndirectBranch | IndirectCall | Return)
}

/// The start, end and path of each mapping of a file, by rising address.
struct Layout(Vec<(u64, u64, String)>);

impl Layout {
    fn of(pid: Pid) -> Self {
        let maps = fs::read_to_string(format!("/proc/{pid}/maps")).unwrap();
        let mappings = maps.lines().filter_map(|line| {
            let (start, end) = line.split_once(' ')?.0.split_once('-')?;
            let [start, end] = [start, end].map(|hex| u64::from_str_radix(hex, 16).unwrap());
            Some((start, end, line[line.find('/')?..].to_owned()))
        });
        Self(mappings.collect())
    }

    fn covered(&self, address: u64) -> Option<Place> {
        let (.., path) = self.0.iter().find(|(start, end, _)| (*start..*end).contains(&address))?;
        let (base, ..) = self.0.iter().find(|(.., other)| other == path)?;
        let name = path.rsplit('/').next()?;
        let is_runtime = LANGUAGE_RUNTIME.iter().any(|prefix| name.starts_with(prefix));
        (!is_runtime).then(|| (name.to_owned(), address - base))
    }
}
