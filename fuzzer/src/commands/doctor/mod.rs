//! `ptfuzz doctor`: what this machine offers a campaign, and how to get what it lacks.

mod limits;
mod tracing;

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use forksrv::self_check::Failure;
use serde_json::{Value, json};

use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Write the report, facts about the CPU and kernel, and any failed trace here, for a bug report
    #[arg(long, value_name = "FOLDER")]
    save: Option<PathBuf>,
    /// Run the PT self-check on emulated PT, which is a test instrument
    #[arg(long)]
    emulated: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Ok,
    /// Campaigns work, but are slower or see less.
    Limited,
    /// Campaigns do not work, or not with the default settings.
    Broken,
}

impl Status {
    fn name(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Limited => "limited",
            Self::Broken => "broken",
        }
    }
}

/// One line of the report.
struct Finding {
    topic: &'static str,
    status: Status,
    found: String,
    fix: Option<String>,
    failures: Vec<Failure>,
}

impl Finding {
    fn ok(topic: &'static str, found: impl ToString) -> Self {
        Self { topic, status: Status::Ok, found: found.to_string(), fix: None, failures: Vec::new() }
    }

    fn limited(topic: &'static str, found: impl ToString, fix: impl ToString) -> Self {
        Self { status: Status::Limited, fix: Some(fix.to_string()), ..Self::ok(topic, found) }
    }

    fn broken(topic: &'static str, found: impl ToString, fix: impl ToString) -> Self {
        Self { status: Status::Broken, ..Self::limited(topic, found, fix) }
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut findings = limits::examine();
    let is_usable = |findings: &[Finding]| findings.iter().all(|finding| finding.status != Status::Broken);
    // Starting a target beyond a limit would fail, or with SIGXFSZ end this process.
    findings.extend(tracing::examine(is_usable(&findings), args.emulated));
    findings.push(match ebpf::probe() {
        Ok(()) => Finding::ok("ebpf", "the observer loads"),
        Err(unavailable) => Finding::limited("ebpf", &unavailable, unavailable.fix()),
    });
    let can_fuzz = is_usable(&findings);

    let as_json = |Finding { topic, status, found, fix, .. }: &Finding| json!({ "topic": topic, "status": status.name(), "found": found, "fix": fix });
    let checks: Vec<Value> = findings.iter().map(as_json).collect();
    let report = json!({ "version": env!("CARGO_PKG_VERSION"), "can_fuzz": can_fuzz, "checks": checks });
    if args.json {
        writeln!(io::stdout(), "{report:#}")?;
    } else {
        write_text(&mut io::stdout().lock(), &findings)?;
    }
    if let Some(folder) = &args.save {
        save(folder, &report, &findings)
            .with_context(|| format!("cannot write to {}; give --save another folder", text::path(folder)))?;
    }
    Ok(if can_fuzz { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

fn write_text(out: &mut impl Write, findings: &[Finding]) -> io::Result<()> {
    for Finding { topic, status, found, fix, .. } in findings {
        writeln!(out, "{:<8} {topic:<14} {}", status.name(), text::printable(found.as_bytes()))?;
        if let Some(fix) = fix {
            writeln!(out, "{:<23} fix: {fix}", "")?;
        }
    }
    Ok(())
}

fn save(folder: &Path, report: &Value, findings: &[Finding]) -> io::Result<()> {
    fs::create_dir_all(folder)?;
    fs::write(folder.join("doctor.json"), format!("{report:#}\n"))?;
    fs::write(folder.join("machine.txt"), describe_machine())?;
    let mut failures = findings.iter().flat_map(|finding| &finding.failures).zip(1..);
    failures.try_for_each(|(failure, number)| failure.save(&folder.join(format!("failure-{number}"))))
}

/// Nothing in it names the user or the host.
fn describe_machine() -> String {
    const FILES: [&str; 7] = [
        "/proc/sys/kernel/osrelease",
        "/proc/sys/kernel/perf_event_paranoid",
        "/proc/sys/kernel/perf_event_mlock_kb",
        "/proc/sys/kernel/yama/ptrace_scope",
        "/proc/self/limits",
        "/proc/cpuinfo",
        "/sys/bus/event_source/devices/intel_pt/type",
    ];
    let caps = fs::read_dir("/sys/bus/event_source/devices/intel_pt/caps").into_iter().flatten().flatten();
    let describe = |path: PathBuf| {
        let content = fs::read_to_string(&path).unwrap_or_else(|error| error.to_string());
        // One CPU stands for all.
        let first_paragraph = content.split("\n\n").next().unwrap_or_default().trim_end();
        format!("== {}\n{first_paragraph}\n", path.display())
    };
    FILES.into_iter().map(PathBuf::from).chain(caps.map(|entry| entry.path())).map(describe).collect()
}
