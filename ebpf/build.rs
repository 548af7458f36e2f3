//! Compiles the kernel side, which the library embeds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rerun-if-env-changed=CLANG");
    compile("observer");
    compile("idleness");
}

fn compile(name: &str) {
    let source = format!("src/{name}.bpf.c");
    let clang = build_tools::clang();
    let object = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(format!("{name}.o"));
    // -g gives the type information with which the loader finds the fields of the running kernel.
    let flags = ["-target", "bpfel", "-mcpu=v3", "-O2", "-g", "-fdebug-compilation-dir=.", "-Wall", "-c"];
    let failure = match Command::new(&clang).args(flags).args([&source, "-o"]).arg(object).status() {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(error) => error.to_string(),
    };
    println!(
        "cargo::error={} cannot build the eBPF observer: {failure}; install the package clang, version 12 or \
         later, or set CLANG to its path",
        clang.display()
    );
}
