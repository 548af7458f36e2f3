//! Wipes credentials from this process's own arguments and environment.
//!
//! Whatever reads them afterwards gets nothing: `ps`, `fuzzer_setup`, the target's environment, and a target that
//! looks into `/proc`, where the sandbox's init shows the fuzzer's memory as its own.

use std::ffi::{CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;

const PREFIXES: [&str; 3] = ["AWS_", "GOOGLE_", "AZURE_"];

unsafe extern "C" {
    /// `argv[0]`. The kernel puts the other arguments straight after it.
    static program_invocation_name: *mut c_char;
}

/// Whether a variable of this name is for a store.
pub fn is_for_a_store(name: &[u8]) -> bool {
    PREFIXES.iter().any(|prefix| name.starts_with(prefix.as_bytes()))
}

fn assert_no_other_thread() {
    let threads = std::fs::read_dir("/proc/self/task").map_or(1, Iterator::count);
    assert_eq!(threads, 1, "credentials are wiped before any thread is started");
}

/// Removes the stores' variables, and returns them.
pub fn take_variables() -> Vec<(String, String)> {
    assert_no_other_thread();
    let mut taken = Vec::new();
    for (name, value) in std::env::vars_os().filter(|(name, _)| is_for_a_store(name.as_bytes())) {
        let Ok(c_name) = CString::new(name.as_bytes()) else { continue };
        // SAFETY: no other thread exists, and `getenv` points at a string in the block that the kernel wrote.
        unsafe {
            let in_place = nix::libc::getenv(c_name.as_ptr());
            if !in_place.is_null() {
                in_place.write_bytes(b'*', nix::libc::strlen(in_place));
                nix::libc::unsetenv(c_name.as_ptr());
            }
        }
        taken.push((name.to_string_lossy().into(), value.to_string_lossy().into()));
    }
    taken
}

/// Writes `masked` over the end of each argument that ends in `open`, which is as long.
pub fn mask_arguments(open: &OsStr, masked: &[u8]) {
    assert_no_other_thread();
    // SAFETY: the C library sets it before `main`, and nothing changes it.
    let mut next = unsafe { program_invocation_name }.cast::<u8>();
    for argument in std::env::args_os() {
        // SAFETY: the arguments lie one after the other on the first stack, and no other thread reads them.
        let in_place = unsafe { std::slice::from_raw_parts_mut(next, argument.len() + 1) };
        next = in_place.as_mut_ptr_range().end;
        if in_place[..argument.len()].ends_with(open.as_bytes()) {
            in_place[argument.len() - open.len()..argument.len()].copy_from_slice(masked);
        }
    }
}
