//! Builds seccomp filters.
//!
//! A call that no rule names is allowed without a look at its arguments, so the kernel caches the verdict
//! and skips the filter.

use std::ops::Range;
use std::sync::atomic::{AtomicI32, Ordering};

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter,
};

use super::sys::{address, syscall};

const AUDIT_ARCH_X86_64: u32 = 0xc000_003e;
/// The first call that is newer than these filters (Linux 6.17). The x32 calls lie above it too.
const FIRST_UNKNOWN_CALL: u32 = 470;

// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCH: u32 = 4;
const ARGS: u32 = 16;

/// What the kernel does with a call.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Action {
    Allow,
    Fail(i32),
    /// Returns 0 and does nothing.
    Pretend,
    /// Stops for the tracer.
    Trace,
    /// Waits for init's verdict.
    AskInit,
}

/// Rules for system calls. The first that matches decides.
pub(crate) struct Filter {
    program: Vec<sock_filter>,
    asks_init: bool,
    /// Once installed, the descriptor on which init is asked.
    listener: AtomicI32,
}

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

/// Skips `skip` instructions unless the loaded word passes `test` against `value`.
fn unless(test: u32, value: u32, skip: u8) -> sock_filter {
    sock_filter { jf: skip, ..statement(BPF_JMP | test | BPF_K, value) }
}

fn verdict(action: Action) -> sock_filter {
    let value = match action {
        Action::Allow => libc::SECCOMP_RET_ALLOW,
        Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        Action::Pretend => libc::SECCOMP_RET_ERRNO,
        Action::Trace => libc::SECCOMP_RET_TRACE,
        Action::AskInit => libc::SECCOMP_RET_USER_NOTIF,
    };
    statement(BPF_RET | BPF_K, value)
}

impl Filter {
    /// A filter that allows every known x86-64 call, and gives `others` to 32-bit and newer calls.
    pub(crate) fn new(others: Action) -> Self {
        let program = vec![
            load(ARCH),
            unless(BPF_JEQ, AUDIT_ARCH_X86_64, 2),
            load(NUMBER),
            unless(BPF_JGE, FIRST_UNKNOWN_CALL, 1),
            verdict(others),
            verdict(Action::Allow),
        ];
        Self { program, asks_init: false, listener: AtomicI32::new(-1) }
    }

    fn add(&mut self, rule: &[sock_filter], action: Action) {
        self.asks_init |= action == Action::AskInit;
        let end = self.program.len() - 1;
        self.program.splice(end..end, rule.iter().copied());
    }

    pub(crate) fn always(&mut self, calls: &[u32], action: Action) {
        for &call in calls {
            self.add(&[unless(BPF_JEQ, call, 1), verdict(action)], action);
        }
    }

    /// A rule for when the low half of argument `index`, under `mask`, is `value`.
    pub(crate) fn when_masked(&mut self, call: u32, index: u32, mask: u32, value: u32, action: Action) {
        self.when_word(call, ARGS + 8 * index, mask, value, action);
    }

    /// A rule for when argument `index` lies in `range`, whose length is a power of two that divides its start.
    /// A shorter one than 4 GiB counts as that long.
    pub(crate) fn when_within(&mut self, call: u32, index: u32, range: Range<u64>, action: Action) {
        let high = |word: u64| (word >> 32) as u32;
        self.when_word(
            call,
            ARGS + 8 * index + 4,
            !high(range.end - range.start - 1),
            high(range.start),
            action,
        );
    }

    fn when_word(&mut self, call: u32, offset: u32, mask: u32, value: u32, action: Action) {
        let rule = [
            unless(BPF_JEQ, call, 5),
            load(offset),
            statement(BPF_ALU | BPF_AND | BPF_K, mask),
            unless(BPF_JEQ, value, 1),
            verdict(action),
            load(NUMBER),
        ];
        self.add(&rule, action);
    }

    /// A rule for when the 32-bit argument `index` is `value`.
    pub(crate) fn when(&mut self, call: u32, index: u32, value: u32, action: Action) {
        self.when_masked(call, index, u32::MAX, value, action);
    }

    /// Applies the filter to the calling thread and all that it starts.
    pub(super) fn install(&self) -> rustix::io::Result<()> {
        let program =
            libc::sock_fprog { len: self.program.len() as u16, filter: self.program.as_ptr().cast_mut() };
        // Without SPEC_ALLOW, older kernels slow a filtered process with speculation barriers.
        let listen = if self.asks_init { libc::SECCOMP_FILTER_FLAG_NEW_LISTENER } else { 0 };
        let flags = libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW | listen;
        let args = [libc::SECCOMP_SET_MODE_FILTER as usize, flags as usize, address(&program)];
        // SAFETY: `program` points to as many instructions as it says.
        let result = unsafe { syscall(libc::SYS_seccomp, args) }?;
        if self.asks_init {
            self.listener.store(result as i32, Ordering::Release);
        }
        Ok(())
    }

    pub(super) fn listener(&self) -> Option<i32> {
        Some(self.listener.load(Ordering::Acquire)).filter(|&fd| fd >= 0)
    }
}
