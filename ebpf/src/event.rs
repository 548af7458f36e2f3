//! What the kernel side reports.

/// Something that a followed thread did. Ids are those of the observer's own PID namespace.
#[derive(Clone, Copy, Debug)]
pub struct Event {
    /// The number that was given to [`Observer::follow`](crate::Observer::follow) for its ancestor.
    pub tree: u32,
    /// The process.
    pub process: i32,
    /// The thread.
    pub thread: i32,
    /// What it did.
    pub kind: Kind,
    /// Its registers at that moment.
    pub registers: libc::user_regs_struct,
}

/// The kinds of [`Event`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    /// The process is new.
    Fork,
    /// It has become another program.
    Exec,
    /// One of [`Faults::signals`](crate::Faults::signals) is being delivered.
    Fault {
        /// Which one.
        signal: i32,
        /// The address that an instruction faulted on, or zero.
        address: u64,
        /// Whether a handler takes it.
        caught: bool,
    },
    /// The thread ends.
    Exit {
        /// As `wait` gives it.
        status: i32,
        /// Whether the process ends with it.
        last: bool,
        /// The signals that it had blocked, with signal 1 as bit 0.
        blocked: u64,
    },
}

/// `struct record` of the kernel side.
#[repr(C)]
struct Record {
    kind: u32,
    tree: u32,
    process: i32,
    thread: i32,
    number: i32,
    flag: u32,
    word: u64,
    registers: libc::user_regs_struct,
}

impl Event {
    pub(crate) fn decode(bytes: &[u8]) -> Self {
        // The kernel's registers lack the last few of ptrace's, the segment bases, which stay zero.
        let mut padded = [0_u8; size_of::<Record>()];
        padded[..bytes.len()].copy_from_slice(bytes);
        // SAFETY: a record is made of integers.
        let Record { kind, tree, process, thread, number, flag, word, registers } =
            unsafe { std::mem::transmute::<[u8; size_of::<Record>()], Record>(padded) };
        let kind = match kind {
            0 => Kind::Fork,
            1 => Kind::Exec,
            2 => Kind::Fault { signal: number, address: word, caught: flag != 0 },
            _ => Kind::Exit { status: number, last: flag != 0, blocked: word },
        };
        Self { tree, process, thread, kind, registers }
    }
}
