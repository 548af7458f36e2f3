//! What stands between a machine and Intel PT, and the cure for each.

use std::fmt;

/// One unmet condition. It displays as the cause.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Missing {
    /// The CPU is from this other vendor.
    #[error("the CPU is {0}, not Intel")]
    Vendor(String),
    /// A hypervisor is present and PT is not.
    #[error("this is a virtual machine without PT")]
    Hypervisor,
    /// An Intel CPU on bare metal does not list the feature.
    #[error("this Intel CPU has no PT")]
    Capability,
    /// The CPU lists the feature, but sysfs has no usable `intel_pt` device.
    #[error("the kernel offers no intel_pt device")]
    Driver,
    /// The kernel, of this release, cannot drop an event at `exec`.
    #[error("Linux {0} is older than 5.13")]
    OldKernel(String),
    /// The kernel has no `perf_event_open`.
    #[error("the kernel has no perf events")]
    PerfEvents,
    /// The sysctl has this value.
    #[error("kernel.perf_event_paranoid is {0}")]
    Paranoid(i32),
    /// As in a container with the default profile.
    #[error("a seccomp filter blocks perf_event_open")]
    Seccomp,
    /// PT, or the LBR that excludes it, is taken.
    #[error("another program is using PT")]
    Busy,
    /// Not even the smallest ring fits.
    #[error("too little memory may be locked")]
    LockedMemory,
    /// A trial failed with this error, for none of the other reasons.
    #[error("the kernel refuses the event: {0}")]
    Refused(String),
}

impl Missing {
    /// What to do about it.
    pub fn fix(&self) -> &'static str {
        match self {
            Self::Vendor(_) => "use a machine with an Intel CPU, Broadwell or later",
            Self::Hypervisor => {
                "run on the host itself or on a bare-metal instance; hypervisors hide PT from guests"
            }
            Self::Capability => {
                "use a Broadwell, Goldmont or later CPU; on one of those, turn on Processor Trace in the firmware set-up"
            }
            Self::Driver => {
                "mount /sys and boot a kernel with CONFIG_PERF_EVENTS and CONFIG_CPU_SUP_INTEL; if `sudo dmesg | grep PT` \
                 says that PT is enabled at boot, turn off firmware tracing"
            }
            Self::OldKernel(_) => "boot Linux 5.13 or later",
            Self::PerfEvents => "boot a kernel built with CONFIG_PERF_EVENTS=y",
            Self::Paranoid(_) => "run `sudo sysctl kernel.perf_event_paranoid=2` on the host",
            Self::Seccomp => {
                "start the container with `--cap-add PERFMON`, or with a seccomp profile that allows perf_event_open"
            }
            Self::Busy => {
                "stop whatever records PT or LBR, such as `perf record -a`; `pgrep -a perf` may find it"
            }
            Self::LockedMemory => {
                "raise `ulimit -l` (in a container, `--ulimit memlock=-1`), or run \
                 `sudo sysctl kernel.perf_event_mlock_kb=65536`"
            }
            Self::Refused(_) => {
                "look in `sudo dmesg` and the audit log for an SELinux or AppArmor denial of perf events"
            }
        }
    }
}

/// Every reason why PT cannot be used here. It displays as a list of causes and fixes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unavailable {
    /// Never empty. Hardware comes first, then the kernel, then settings.
    pub missing: Vec<Missing>,
}

impl Unavailable {
    /// The causes on one line, for the start-up message.
    pub fn summary(&self) -> String {
        self.missing.iter().map(Missing::to_string).collect::<Vec<_>>().join("; ")
    }
}

impl fmt::Display for Unavailable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Intel PT is unavailable (`--tracer soft` works without it):")?;
        self.missing.iter().try_for_each(|missing| write!(f, "\n  - {missing}: {}", missing.fix()))
    }
}

impl std::error::Error for Unavailable {}
