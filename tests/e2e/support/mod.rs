//! What the tests share: samples, the ways to run them, and the single-stepping reference.

#[macro_use]
pub mod mode;

pub mod command;
pub mod coverage;
pub mod reference;
pub mod run;
pub mod sample;

use std::path::{Path, PathBuf};

use nix::sys::resource::{Resource, setrlimit};
use tempfile::TempDir;

/// A path within the checkout.
pub fn in_checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// An empty folder that goes away with the value.
pub fn folder() -> TempDir {
    TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

/// Keeps tables out of the user's cache, and core dumps out of the checkout.
extern "C" fn isolate() {
    // SAFETY: this runs before `main`, so no other thread can be reading the environment.
    unsafe { std::env::set_var("XDG_CACHE_HOME", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache")) };
    setrlimit(Resource::RLIMIT_CORE, 0, 0).unwrap();
}

#[used]
#[unsafe(link_section = ".init_array")]
static ISOLATE: extern "C" fn() = isolate;
