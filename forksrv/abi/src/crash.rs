//! The crashes that end in an ordinary exit. The agent and the native runner judge them by these same rules.

use crate::memory::Memory;

/// The descriptor whose writes go to [`LastWords::note_write`].
pub const STDERR: u32 = 2;

const RUST_PANIC_STATUS: u8 = 101;
const GO_PANIC_STATUS: u8 = 2;
/// Rust may write a panic's first line in pieces: the opening, the thread's name, a bracket, its id, the rest.
const RUST_PIECES: u8 = 5;
/// How much of a write decides whether to read more, and how much is read at most.
const OPENING_LEN: usize = 16;
const LINE_LEN: usize = 256;

/// What a process has announced on stderr.
///
/// Only the start of a write counts, and Go's markers must be whole writes, as its runtime makes them. So a
/// program that quotes its input in a message is not mistaken for one that panics.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastWords {
    /// How many more writes may belong to the first line of a Rust panic.
    rust_pieces: u8,
    rust_panic: bool,
    go_heading: bool,
    go_traceback: bool,
    sanitizer_report: bool,
}

fn contains(text: &[u8], part: &[u8]) -> bool {
    text.windows(part.len()).any(|window| window == part)
}

impl LastWords {
    /// Takes in a `write` to stderr.
    pub fn note_write(&mut self, memory: &mut impl Memory, address: u64, len: u64) {
        let mut opening = [0; OPENING_LEN];
        let opening = &mut opening[..OPENING_LEN.min(len as usize)];
        if memory.read(address, opening).is_err() {
            return;
        }
        self.go_heading |= matches!(&*opening, b"panic: " | b"fatal error: ");
        self.go_traceback |= self.go_heading && opening == b"goroutine ";
        if opening.strip_prefix(b"\n").unwrap_or(opening).starts_with(b"thread '") {
            self.rust_pieces = RUST_PIECES;
        }
        let is_summary = opening.starts_with(b"SUMMARY: ");
        if self.rust_pieces == 0 && !is_summary {
            return;
        }
        let mut line = [0; LINE_LEN];
        let line = &mut line[..LINE_LEN.min(len as usize)];
        if memory.read(address, line).is_ok() {
            self.rust_panic |= self.rust_pieces != 0 && contains(line, b" panicked at ");
            self.sanitizer_report |= is_summary && contains(line, b"Sanitizer: ");
        }
        self.rust_pieces = self.rust_pieces.saturating_sub(1);
    }

    /// Whether Rust has begun to report a panic.
    pub fn has_rust_panic(&self) -> bool {
        self.rust_panic
    }

    /// Whether exiting with `status` now is a crash.
    pub fn is_crash(&self, status: u8) -> bool {
        self.rust_panic && status == RUST_PANIC_STATUS
            || self.go_traceback && status == GO_PANIC_STATUS
            || self.sanitizer_report && status != 0
    }
}

/// The frame of a signal handler that has been entered and has not returned. It may have left by `longjmp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SignalFrame {
    /// The stack pointer on entry.
    pub address: u64,
    /// The return address, then `uc_flags`, `uc_link` and `uc_stack`.
    head: [u64; 6],
}

impl SignalFrame {
    /// The frame of a handler that is about to run with this stack pointer.
    pub fn at(memory: &mut impl Memory, address: u64) -> Option<Self> {
        let mut words = [[0; 8]; 6];
        memory.read(address, words.as_flattened_mut()).ok()?;
        Some(Self { address, head: words.map(u64::from_ne_bytes) })
    }

    /// Whether a thread with this stack pointer is still inside. A jump out need not make a system call, but it
    /// leaves the stack above the frame, and calls that go as deep again overwrite the frame.
    pub fn is_live(&self, memory: &mut impl Memory, stack: u64) -> bool {
        let [.., alternate, _, alternate_len] = self.head;
        let is_alternate = |address: u64| address.wrapping_sub(alternate) < alternate_len;
        stack <= self.address
            && is_alternate(stack) == is_alternate(self.address)
            && Self::at(memory, self.address) == Some(*self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::Fault;

    struct Text(&'static str);

    impl Memory for Text {
        fn read(&mut self, _: u64, into: &mut [u8]) -> Result<(), Fault> {
            into.copy_from_slice(&self.0.as_bytes()[..into.len()]);
            Ok(())
        }

        fn write(&mut self, _: u64, _: &[u8]) -> Result<(), Fault> {
            Err(Fault)
        }
    }

    #[test]
    fn only_a_runtimes_own_words_with_its_own_status_are_a_crash() {
        let cases: [(&[&str], u8, bool); 11] = [
            (&["\nthread 'main' (7) panicked at a.rs:1:1:\nno\n"], 101, true),
            (&["\nthread '", "main", "' (", "7", ") panicked at ", "a.rs"], 101, true),
            (&["thread '", "main", "' panicked at '", "no"], 101, true),
            (&["\nthread 'main' (7) panicked at a.rs:1:1:\nno\n"], 1, false),
            (&["bad line: thread 'main' panicked at a.rs"], 101, false),
            (&["panic: ", "no", "\n", "\n", "goroutine ", "1"], 2, true),
            (&["fatal error: ", "no such file\n"], 2, false),
            (&["panic: no\n\ngoroutine 1 [running]:\n"], 2, false),
            (&["SUMMARY: MemorySanitizer: use-of-uninitialized-value\n"], 86, true),
            (&["SUMMARY: LeakSanitizer: 7 byte(s) leaked\n"], 0, false),
            (&["SUMMARY: 3 errors\n"], 23, false),
        ];
        for (writes, status, expected) in cases {
            let mut words = LastWords::default();
            writes.iter().for_each(|text| words.note_write(&mut Text(text), 0, text.len() as u64));
            assert_eq!(words.is_crash(status), expected, "{writes:?}");
        }
    }
}
