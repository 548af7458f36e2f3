//! Builds the agent and the guarded allocator as free-standing images, which this crate embeds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

use ptfuzz_abi::layout::IMAGE;

fn main() {
    let link_args = [
        "-nostartfiles".into(),
        "-nostdlib".into(),
        "-static".into(),
        "-no-pie".into(),
        // The address needs more than 32 bits, so references must stay relative.
        "-Wl,--no-relax,-z,norelro,--build-id=none".into(),
        format!("-Wl,--defsym=image_address={:#x},--defsym=image_len={:#x}", IMAGE.address(), IMAGE.len),
        format!("-T{}", folder_in("CARGO_MANIFEST_DIR").join("agent/image.ld").display()),
    ];
    let built = build("agent", &["--bin=agent-image"], &link_args);
    println!("cargo::rustc-env=AGENT_IMAGE={}", built.join("agent-image").display());

    let link_args = ["-nostartfiles", "-nostdlib", "-Wl,-Bsymbolic,--strip-debug"].map(String::from);
    let built = build("guard", &["--lib", "--crate-type=cdylib"], &link_args);
    println!("cargo::rustc-env=GUARD_IMAGE={}", built.join("libptfuzz_guard.so").display());
    println!("cargo::rerun-if-changed=abi");
    // It holds their profile.
    println!("cargo::rerun-if-changed=../Cargo.toml");
}

fn folder_in(variable: &str) -> PathBuf {
    env::var_os(variable).expect("cargo sets it").into()
}

/// Builds the crate in `folder`, and gives the folder of the result.
fn build(folder: &str, product: &[&str], link_args: &[String]) -> PathBuf {
    let target_dir = folder_in("OUT_DIR").join("agent");
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        // The sources may be read-only, or cargo's own copy of a repository.
        .args(["rustc", "--locked", "--profile=agent", "--features=image"])
        .args(product)
        .arg("--manifest-path")
        .arg(folder_in("CARGO_MANIFEST_DIR").join(folder).join("Cargo.toml"))
        .arg("--target-dir")
        .arg(&target_dir)
        .env("CARGO_BUILD_BUILD_DIR", &target_dir)
        .args(["--target=x86_64-unknown-linux-gnu", "--"])
        .args(link_args.iter().map(|arg| format!("-Clink-arg={arg}")))
        // The agent saves only the SSE registers, so a user's `target-cpu` must not reach it.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-cpu=x86-64")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be run");
    assert!(status.success(), "the {folder} did not build");
    println!("cargo::rerun-if-changed={folder}");
    target_dir.join("x86_64-unknown-linux-gnu/agent")
}
