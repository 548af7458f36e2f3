//! Undoing what a run does to the address space, at a cost that follows what it did.

mod calls;
mod regions;
mod tracker;

pub use calls::{Break, madvise, mremap, munmap};
use tracker::tracker;

/// Lists the mappings that runs start with. `code_cache` is not one of the target's.
pub fn take_snapshot(code_cache: u64) {
    tracker().regions.capture(code_cache);
}

/// Undoes, from the server, what the last worker wrote to memory that the two share.
pub fn restore_shared() {
    tracker().regions.restore_shared();
}

/// Prepares a new worker to restore itself.
pub fn start_tracking() {
    tracker().start();
}

/// Whether this process can still restore itself.
pub fn is_tracking() -> bool {
    tracker().is_active()
}

/// Gives up on restoring this process.
pub fn stop_tracking() {
    tracker().stop();
}

/// Deals with a write fault if it comes from the tracking, and tells whether it did.
pub fn on_write_fault(address: u64) -> bool {
    tracker().on_write_fault(address)
}

/// Brings the address space back to the snapshot, and tells whether that worked.
pub fn restore() -> bool {
    tracker().restore()
}
