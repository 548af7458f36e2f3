//! The kernel's features and this process's limits, each tried rather than guessed from a version.

use std::io;

use forksrv::{LEAST_ADDRESS_SPACE, LEAST_DESCRIPTORS};
use nix::libc;
use nix::sys::personality::{self, Persona};
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};

use super::Finding;

pub fn examine() -> Vec<Finding> {
    vec![syscall_dispatch(), xsave(), address_randomization(), descriptors(), address_space(), file_size()]
}

fn syscall_dispatch() -> Finding {
    const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
    // SAFETY: this turns off what is off already, and passes no pointer.
    if unsafe { libc::prctl(PR_SET_SYSCALL_USER_DISPATCH, 0_u64, 0_u64, 0_u64, 0_u64) } == 0 {
        return Finding::ok("kernel", format!("Linux {} has syscall user dispatch", release.trim()));
    }
    let cause = io::Error::last_os_error();
    let found = format!("Linux {} refuses syscall user dispatch: {cause}", release.trim());
    Finding::broken(
        "kernel",
        found,
        "boot Linux 5.13 or later, and run outside gVisor and user-mode emulators",
    )
}

fn xsave() -> Finding {
    if is_x86_feature_detected!("xsave") {
        return Finding::ok("cpu", "has XSAVE");
    }
    Finding::broken(
        "cpu",
        "lacks XSAVE",
        "give the virtual machine the host's processor model, as with `-cpu host`",
    )
}

fn address_randomization() -> Finding {
    let tried = personality::get().and_then(|usual| {
        personality::set(usual | Persona::ADDR_NO_RANDOMIZE)?;
        personality::set(usual)
    });
    match tried {
        Ok(_) => Finding::ok("aslr", "can be turned off for the target"),
        Err(errno) => Finding::limited(
            "aslr",
            format!("cannot be turned off for the target ({errno}), so some crashes will not repeat"),
            "allow personality() in the seccomp profile; for a container, `--security-opt seccomp=unconfined`",
        ),
    }
}

fn descriptors() -> Finding {
    let fix = format!(
        "run `ulimit -n {LEAST_DESCRIPTORS}`; for a container, `--ulimit nofile={LEAST_DESCRIPTORS}`"
    );
    limit("descriptors", Resource::RLIMIT_NOFILE, LEAST_DESCRIPTORS, "open files", &fix)
}

fn address_space() -> Finding {
    limit(
        "address-space",
        Resource::RLIMIT_AS,
        LEAST_ADDRESS_SPACE,
        "bytes",
        "run `ulimit -v unlimited`, and limit the target with -m",
    )
}

/// The memory that is shared with the target is a file, as large as the address space that it takes.
fn file_size() -> Finding {
    limit("file-size", Resource::RLIMIT_FSIZE, LEAST_ADDRESS_SPACE, "bytes", "run `ulimit -f unlimited`")
}

fn limit(topic: &'static str, resource: Resource, least: u64, unit: &str, fix: &str) -> Finding {
    match getrlimit(resource).map_or(RLIM_INFINITY, |(soft, _)| soft) {
        RLIM_INFINITY => Finding::ok(topic, "no limit"),
        limit if limit >= least => Finding::ok(topic, format!("up to {limit} {unit}")),
        limit => Finding::broken(topic, format!("up to {limit} {unit}, and {least} are needed"), fix),
    }
}
