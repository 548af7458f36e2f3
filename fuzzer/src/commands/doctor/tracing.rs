//! The checks that start the self-check's routine: the sandbox, ptrace and the tracers.

use forksrv::pt::{CoreKind, DEFAULT_RING_SIZE, Missing, Support};
use forksrv::self_check::SelfCheck;
use forksrv::{Config, Error, Reset, SandboxKind, Tracer};

use super::Finding;
use crate::options::reset_name;

const RESETS: [Reset; 2] = [Reset::Snapshot, Reset::Fork];
const REPORT_IT: &str = "please report it, with the folder that `ptfuzz doctor --save FOLDER` writes";
const ALLOW_NAMESPACES: &str = "allow user namespaces: `sudo sysctl user.max_user_namespaces=15000`, on Ubuntu \
    `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`, and for a container `--security-opt \
    seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`";

pub fn examine(may_start: bool, emulated: bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut config = Config::default();
    let can_start = match may_start.then(|| SelfCheck::new(&config)) {
        None => false,
        Some(Ok(check)) => start(&check, &mut config, &mut findings),
        Some(Err(error)) => {
            findings.push(Finding::broken(
                "self-check",
                error,
                "set TMPDIR to a folder that allows execution",
            ));
            false
        }
    };
    if can_start {
        findings.extend(RESETS.map(|reset| soft(&Config { reset: Some(reset), ..config.clone() })));
    }

    let (tracer, kinds) = if emulated {
        (Tracer::PtEmulated, vec![CoreKind { name: "emulated", cpus: Vec::new() }])
    } else {
        (Tracer::Pt, hardware(&mut findings))
    };
    for kind in kinds.iter().filter(|_| can_start) {
        let allowed = crate::cpu::allowed();
        let cpu = kind.cpus.iter().copied().find(|&cpu| allowed.is_set(cpu) == Ok(true));
        if cpu.is_none() && !kind.cpus.is_empty() {
            let found = format!("{}: not checked, since ptfuzz may not run on those cores", kind.name);
            findings.push(Finding::limited(
                "pt",
                found,
                "widen `taskset` or the container's `--cpuset-cpus`",
            ));
            continue;
        }
        let with = |reset| Config { cpu, reset: Some(reset), ..config.clone() };
        findings.extend(
            RESETS.map(|reset| pt(&with(reset), tracer, &format!("{}, {}", kind.name, reset_name(reset)))),
        );
    }
    findings
}

/// Says whether a target can be started at all, if need be after turning the sandbox off in `config`.
fn start(check: &SelfCheck, config: &mut Config, findings: &mut Vec<Finding>) -> bool {
    if let Err(error) = check.sandbox(SandboxKind::None) {
        findings.push(match error {
            Error::Ptrace(cause) => Finding::broken(
                "ptrace",
                format!("a child cannot be traced: {cause}"),
                "run outside strace -f and debuggers; `sudo sysctl kernel.yama.ptrace_scope=1` (from 3 it \
                 takes a reboot); give a container `--cap-add SYS_PTRACE`",
            ),
            other => Finding::broken(
                "start",
                other,
                "check `ulimit -u`, `ulimit -n` and that /dev/shm is writable",
            ),
        });
        return false;
    }
    findings.push(Finding::ok("ptrace", "a child can be traced"));
    findings.push(match check.sandbox(SandboxKind::Namespaces) {
        Ok(()) => Finding::ok("sandbox", "namespaces"),
        Err(namespaces) => match check.sandbox(SandboxKind::Landlock) {
            Ok(()) => {
                let found = format!(
                    "Landlock, so targets have no network and write only to scratch; namespaces: {namespaces}"
                );
                Finding::limited("sandbox", found, ALLOW_NAMESPACES)
            }
            Err(landlock) => {
                config.target.no_sandbox = true;
                let found = format!(
                    "none, so only --no-sandbox works; namespaces: {namespaces}; Landlock: {landlock}"
                );
                Finding::broken(
                    "sandbox",
                    found,
                    format!("boot with landlock in `lsm=`, or {ALLOW_NAMESPACES}"),
                )
            }
        },
    });
    true
}

fn soft(config: &Config) -> Finding {
    let reset = config.reset.map_or("", reset_name);
    match SelfCheck::new(config).map(|check| check.soft()) {
        Ok(Ok(())) => Finding::ok("soft", format!("{reset}: the software tracer passed its self-check")),
        Ok(Err(failure)) => {
            let fix = format!("fix what else is broken; if nothing is, {REPORT_IT}");
            let finding = Finding::broken("soft", format!("{reset}: {failure}"), fix);
            Finding { failures: vec![failure], ..finding }
        }
        Err(error) => Finding::broken("soft", error, REPORT_IT),
    }
}

/// Returns the kinds of core that have PT.
fn hardware(findings: &mut Vec<Finding>) -> Vec<CoreKind> {
    let support = match Support::probe() {
        Ok(support) => support,
        Err(unavailable) => {
            findings
                .extend(unavailable.missing.iter().map(|cause| Finding::limited("pt", cause, cause.fix())));
            return Vec::new();
        }
    };
    findings.push(Finding::ok("pt", format!("present, with {} address filters", support.address_filters)));
    let found = format!("allows each worker a PT ring of {} KiB to start with", support.ring_size >> 10);
    findings.push(if support.ring_size < DEFAULT_RING_SIZE {
        Finding::limited("locked-memory", found, Missing::LockedMemory.fix())
    } else {
        Finding::ok("locked-memory", found)
    });
    support.core_kinds
}

fn pt(config: &Config, tracer: Tracer, label: &str) -> Finding {
    let checked = match SelfCheck::new(config) {
        Ok(check) => check.pt(tracer),
        Err(error) => return Finding::limited("pt", error, REPORT_IT),
    };
    let found = format!("{label}: {}", checked.summary());
    if checked.failures.is_empty() {
        return Finding::ok("pt", found);
    }
    Finding { failures: checked.failures, ..Finding::limited("pt", found, REPORT_IT) }
}
