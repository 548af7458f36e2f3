//! Builds the agent as a free-standing image, which the executor embeds.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use ptfuzz_abi::layout::IMAGE;

fn main() {
    let agent = Path::new(env!("CARGO_MANIFEST_DIR")).join("agent");
    let target_dir = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("agent");
    let link_args = [
        "-nostartfiles".into(),
        "-nostdlib".into(),
        "-static".into(),
        "-no-pie".into(),
        // The address needs more than 32 bits, so references must stay relative.
        "-Wl,--no-relax,-z,norelro,--build-id=none".into(),
        format!("-Wl,--defsym=image_address={:#x},--defsym=image_len={:#x}", IMAGE.address(), IMAGE.len),
        format!("-T{}", agent.join("image.ld").display()),
    ];
    let status = Command::new(env::var_os("CARGO").expect("cargo sets CARGO"))
        .args(["rustc", "--profile=agent", "--features=image", "--bin=agent-image", "--manifest-path"])
        .arg(agent.join("Cargo.toml"))
        .arg("--target-dir")
        .arg(&target_dir)
        .args(["--target=x86_64-unknown-linux-gnu", "--"])
        .args(link_args.map(|arg| format!("-Clink-arg={arg}")))
        // The agent saves only the SSE registers, so a user's `target-cpu` must not reach it.
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-cpu=x86-64")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()
        .expect("cargo can be run");
    assert!(status.success(), "the agent did not build");
    let image = target_dir.join("x86_64-unknown-linux-gnu/agent/agent-image");
    println!("cargo::rustc-env=AGENT_IMAGE={}", image.display());
    println!("cargo::rerun-if-changed=agent");
    println!("cargo::rerun-if-changed=abi");
}
