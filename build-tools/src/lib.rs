//! Stops the build, with the packages to install, if a tool is missing. Its build script does that.
//!
//! libipt's build script would fail without naming a package. Cargo first runs whatever has the most steps
//! waiting for it, so the check is a crate of its own, beneath another build script, where it comes first.

use std::env;
use std::ffi::OsString;

/// The compiler for eBPF.
pub fn clang() -> OsString {
    env::var_os("CLANG").unwrap_or_else(|| "clang".into())
}
