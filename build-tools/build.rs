//! Names every missing tool at once.

use std::env;
use std::process::Command;

/// A command, its Debian packages, and the variable with which a user chooses another. clang brings libclang.
const TOOLS: [(&str, &str, &str); 4] = [
    ("cc", "gcc libc6-dev", "CC"),
    ("clang", "clang", "CLANG"),
    ("cmake", "cmake", "CMAKE"),
    ("make", "make", "CMAKE_GENERATOR"),
];

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let mut packages = Vec::new();
    for (tool, package, variable) in TOOLS {
        if env::var_os(variable).is_none() && Command::new(tool).arg("--version").output().is_err() {
            println!(
                "cargo::error=building ptfuzz needs {tool}; put it on PATH, or choose another with {variable}"
            );
            packages.push(package);
        }
    }
    if !packages.is_empty() {
        println!("cargo::error=on Debian or Ubuntu, run: sudo apt install {}", packages.join(" "));
    }
}
