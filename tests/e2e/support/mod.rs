//! What the tests share: samples, the ways to run them, and the single-stepping reference.

#[macro_use]
pub mod mode;

pub mod command;
pub mod coverage;
pub mod daemons;
pub mod kinds;
pub mod processes;
pub mod reference;
pub mod run;
pub mod sample;

use std::io::Write;
use std::path::PathBuf;

use nix::sys::resource::{Resource, setrlimit};
use tempfile::TempDir;

/// Names a folder that holds copies of `ptfuzz` and `targets/`, for a user who cannot reach the checkout.
pub const OTHER_HOME: &str = "PTFUZZ_TEST_HOME";

fn home_or(usual: &str) -> PathBuf {
    std::env::var_os(OTHER_HOME).map_or(usual.into(), PathBuf::from)
}

/// A path within the checkout.
pub fn in_checkout(path: &str) -> PathBuf {
    home_or(concat!(env!("CARGO_MANIFEST_DIR"), "/..")).join(path)
}

pub fn ptfuzz_path() -> PathBuf {
    home_or(env!("CARGO_BIN_EXE_ptfuzz").trim_end_matches("ptfuzz")).join("ptfuzz")
}

/// Where the tests keep their files.
pub fn workplace() -> PathBuf {
    home_or(env!("CARGO_TARGET_TMPDIR"))
}

/// An empty folder that goes away with the value.
pub fn folder() -> TempDir {
    TempDir::new_in(workplace()).unwrap()
}

/// Says why a test cannot run here, past the harness's capture.
pub fn skip(why: &str) {
    let _ = writeln!(std::io::stderr(), "SKIPPED: {why}");
}

/// Keeps tables out of the user's cache, and core dumps out of the checkout.
extern "C" fn isolate() {
    // SAFETY: this runs before `main`, so no other thread can be reading the environment.
    unsafe { std::env::set_var("XDG_CACHE_HOME", workplace().join("cache")) };
    setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
}

#[used]
#[unsafe(link_section = ".init_array")]
static ISOLATE: extern "C" fn() = isolate;
