//! The kinds of sandbox, each reached as a user would come by it.

use forksrv::{Sandbox, SandboxKind, Target};
use nix::libc;

use super::skip;

pub const KINDS: [SandboxKind; 3] = [SandboxKind::Namespaces, SandboxKind::Landlock, SandboxKind::None];

/// Runs `check` where ptfuzz picks `kind`, given the value for `--no-sandbox` that it passes.
pub fn under(kind: SandboxKind, check: impl FnOnce(bool) + Send) {
    let no_sandbox = kind == SandboxKind::None;
    let on_thread = || {
        if kind == SandboxKind::Landlock {
            refuse_mounts();
        }
        let picked = Sandbox::new(&Target { program: "true".into(), no_sandbox, ..Target::default() });
        match picked.map(|sandbox| sandbox.kind()) {
            Ok(picked) if picked == kind => check(no_sandbox),
            other => skip(&format!("no {kind} sandbox here: {other:?}")),
        }
    };
    std::thread::scope(|scope| drop(scope.spawn(on_thread)));
}

/// As Ubuntu's AppArmor does in a user namespace. It holds for this thread and what that starts.
fn refuse_mounts() {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = [
        instruction(libc::BPF_LD | libc::BPF_ABS, 0, 0),
        instruction(libc::BPF_JMP | libc::BPF_JEQ, 1, libc::SYS_mount as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    nix::sys::prctl::set_no_new_privs().unwrap();
    // SAFETY: the filter points to as many instructions as it says.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) }, 0);
}
