//! Why a run was not restored in place.

/// A system call, as far as it takes to name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallName {
    /// Its number.
    pub number: u16,
    /// For `ioctl` and its like, the operation; otherwise zero.
    pub operation: u32,
}

/// What stood in the way. The first four cost a new worker, the others a new start of the target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    /// The worker was told not to try, and no call would have stood in its way.
    Declined,
    /// The effects of this call cannot be undone.
    Call(CallName),
    /// The changes to the address space were too many, or of a kind that cannot be undone.
    Memory,
    /// The worker died before it could report.
    WorkerDied,
    /// This call changed a pipe, socket or the like that the snapshot holds too.
    SharedObject(CallName),
    /// The changes to files could not be undone.
    Files,
    /// The process that holds the snapshot died, or stopped answering.
    ServerLost,
}

impl Obstacle {
    /// As one word, which is never zero.
    pub fn encode(self) -> u64 {
        let with = |call: CallName| u64::from(call.number) << 16 | u64::from(call.operation) << 32;
        match self {
            Self::Declined => 1,
            Self::Call(call) => 2 | with(call),
            Self::Memory => 3,
            Self::WorkerDied => 4,
            Self::SharedObject(call) => 5 | with(call),
            Self::Files => 6,
            Self::ServerLost => 7,
        }
    }

    /// `None` if the word is no obstacle.
    pub fn decode(word: u64) -> Option<Self> {
        let call = CallName { number: (word >> 16) as u16, operation: (word >> 32) as u32 };
        Some(match word as u16 {
            1 => Self::Declined,
            2 => Self::Call(call),
            3 => Self::Memory,
            4 => Self::WorkerDied,
            5 => Self::SharedObject(call),
            6 => Self::Files,
            7 => Self::ServerLost,
            _ => return None,
        })
    }
}
