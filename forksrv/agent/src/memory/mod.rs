//! Undoing what a run does to the address space, at a cost that follows what it did.

mod calls;
mod heap;
mod regions;
mod tracker;
mod wiped;

pub use calls::{Break, madvise, mremap};
use ptfuzz_abi::buckets::Avx2;
use ptfuzz_abi::obstacle::Obstacle;
use tracker::tracker;
pub use wiped::WipedOnFork;

use crate::calls::Call;
use crate::machine::fixed::Global;
use crate::machine::user;

/// What to tell the fuzzer if this worker turns out not to restore itself.
static OBSTACLE: Global<Obstacle> = Global::new(Obstacle::Declined);

/// Lists the mappings that runs start with. `code_cache` is not one of the target's.
pub fn take_snapshot(code_cache: u64) {
    *OBSTACLE.get() = Obstacle::Declined;
    tracker().regions.capture(code_cache);
}

/// Where the snapshot's first mapping starts.
pub fn lowest_address() -> Option<u64> {
    tracker().regions.from(0).map(|region| region.start)
}

/// Undoes, from the server, what the last worker wrote to memory that the two share.
pub fn restore_shared() {
    tracker().regions.restore_shared();
}

/// Prepares a new worker to restore itself.
pub fn start_tracking(avx2: Option<Avx2>) {
    *OBSTACLE.get() = Obstacle::Memory;
    tracker().start(avx2);
}

/// Whether this process can still restore itself.
pub fn is_tracking() -> bool {
    tracker().is_active()
}

/// Gives up on restoring this process, because of the system call under way.
pub fn stop_tracking() {
    if is_tracking() || obstacle() == Obstacle::Declined {
        *OBSTACLE.get() = Obstacle::Call(Call::current().name());
    }
    tracker().stop();
}

/// Why this process has not restored itself.
pub fn obstacle() -> Obstacle {
    *OBSTACLE.get()
}

/// Deals with a write fault if it comes from the tracking, and tells whether it did.
pub fn on_write_fault(address: u64) -> bool {
    tracker().on_write_fault(address)
}

/// Lets the kernel write to the target's memory.
pub fn prepare_write(address: u64, len: u64) {
    let mut rest = address..address.saturating_add(len);
    while let Some(piece) = tracker().piece(rest.clone()).filter(|_| address != 0) {
        user::touch(piece.start, piece.end - piece.start);
        rest.start = piece.end;
    }
}

/// Brings the address space back to the snapshot, and tells whether that worked.
pub fn restore() -> bool {
    tracker().restore()
}
