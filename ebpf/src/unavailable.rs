//! Why the observer cannot run, and what to do about it.

use std::error::Error;
use std::io;
use std::path::Path;

use rustix::thread::{CapabilitySet, capabilities};

const KERNEL_TYPES: &str = "/sys/kernel/btf/vmlinux";

/// It displays as the cause alone; [`fix`](Self::fix) gives the way out.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Unavailable {
    /// The process lacks a capability.
    #[error("eBPF needs CAP_BPF and CAP_PERFMON")]
    NoCapabilities,
    /// The kernel does not describe its own structures.
    #[error("{KERNEL_TYPES} is missing")]
    NoKernelTypes,
    /// The capabilities are there, but count only in a user namespace, or a policy forbids `bpf`.
    #[error("a container or a security policy forbids eBPF")]
    Forbidden,
    /// The kernel lacks a feature.
    #[error("the kernel does not take the eBPF program: {0}")]
    Rejected(String),
}

impl Unavailable {
    /// What makes the observer work, as one line.
    pub fn fix(&self) -> &'static str {
        match self {
            Self::NoCapabilities => {
                "run ptfuzz as root, or once: sudo setcap cap_bpf,cap_perfmon=ep \"$(command -v ptfuzz)\"; \
                 give a container --cap-add BPF --cap-add PERFMON"
            }
            Self::NoKernelTypes => "mount sysfs on /sys, and use a kernel with CONFIG_DEBUG_INFO_BTF=y",
            Self::Forbidden => {
                "run ptfuzz outside user namespaces, allow bpf() in the seccomp or security profile, and \
                 keep kernel lockdown below confidentiality"
            }
            Self::Rejected(_) => "use Linux 5.15 or later with CONFIG_BPF_SYSCALL=y and CONFIG_BPF_EVENTS=y",
        }
    }

    /// The checks that cost nothing.
    pub(crate) fn check() -> Result<(), Self> {
        let held = capabilities(None).map_or(CapabilitySet::empty(), |sets| sets.effective);
        if !held.contains(CapabilitySet::BPF | CapabilitySet::PERFMON)
            && !held.contains(CapabilitySet::SYS_ADMIN)
        {
            return Err(Self::NoCapabilities);
        }
        if Path::new(KERNEL_TYPES).exists() { Ok(()) } else { Err(Self::NoKernelTypes) }
    }

    pub(crate) fn from_error(error: impl Error + 'static) -> Self {
        let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        let root = chain.last().and_then(|root| root.downcast_ref::<io::Error>());
        if root.and_then(io::Error::raw_os_error) == Some(libc::EPERM) {
            return Self::Forbidden;
        }
        // The verifier's log runs to pages, and ends with the reason and a line of statistics.
        let text = error.to_string();
        let reason = text.lines().rfind(|line| {
            !line.is_empty()
                && !["processed ", "verification time", "stack depth"].iter().any(|s| line.starts_with(s))
        });
        let cause = root.map_or_default(|root| format!(" ({root})"));
        Self::Rejected(format!("{}{cause}", reason.unwrap_or_default()))
    }
}
