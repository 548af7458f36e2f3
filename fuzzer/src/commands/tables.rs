//! `ptfuzz tables`: what static analysis finds in a program, and how its edges get their slots.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Result;
use collafl_tables::{Counts, SlotMap, Summary, is_runtime_library, needed_libraries};
use forksrv::{Program, Target};
use serde_json::{Value, json};

use crate::text;

#[derive(clap::Args)]
pub struct Args {
    /// A program or shared library; it is read, never run
    binary: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let binary = locate(args.binary)?;
    let mut modules = needed_libraries(&binary)?;
    modules.retain(|library| !is_runtime_library(library));
    modules.insert(0, binary);
    let modules: Vec<&Path> = modules.iter().map(PathBuf::as_path).collect();
    let summary = SlotMap::open(&modules)?.summary();
    let mut out = io::stdout().lock();
    if args.json {
        write_json(&mut out, &modules, &summary)?;
    } else {
        write_text(&mut out, &modules, &summary)?;
    }
    Ok(ExitCode::SUCCESS)
}

/// A bare name is looked up as for a campaign. A path may also name a library, which a campaign would refuse.
fn locate(binary: PathBuf) -> Result<PathBuf> {
    if binary.as_os_str().as_encoded_bytes().contains(&b'/') {
        return Ok(binary);
    }
    Ok(Program::resolve(&Target { program: binary.into(), ..Target::default() })?.path().to_owned())
}

fn columns(counts: &Counts) -> [(&'static str, usize); 5] {
    let Counts { blocks, edges, fmul, fhash, fsingle } = *counts;
    [("blocks", blocks), ("edges", edges), ("fmul", fmul), ("fhash", fhash), ("fsingle", fsingle)]
}

fn write_text(out: &mut impl Write, modules: &[&Path], summary: &Summary) -> io::Result<()> {
    let total = &summary.total;
    writeln!(out, "{}  module", columns(total).map(|(title, _)| format!("{title:>9}")).concat())?;
    let names = modules.iter().map(text::path).chain(["total".to_owned()]);
    for (name, counts) in names.zip(summary.modules.iter().chain([total])) {
        writeln!(out, "{}  {name}", columns(counts).map(|(_, count)| format!("{count:>9}")).concat())?;
    }
    let free = summary.map_size - total.edges;
    writeln!(
        out,
        "\nmap size: {} slots, {free} of them free for edges first seen at run time",
        summary.map_size
    )?;
    let colliding = summary.afl_colliding_edges;
    let share = 100.0 * colliding as f64 / total.edges.max(1) as f64;
    writeln!(out, "AFL's hash would put {colliding} edges ({share:.1}%) on a shared slot of its 65536")
}

fn write_json(out: &mut impl Write, modules: &[&Path], summary: &Summary) -> io::Result<()> {
    let object = |counts| Value::from_iter(columns(counts));
    let module = |(path, counts): (&&Path, _)| {
        let mut module = object(counts);
        module["path"] = json!(path.to_string_lossy());
        module
    };
    let mut report = object(&summary.total);
    report["map_size"] = json!(summary.map_size);
    report["afl_colliding_edges"] = json!(summary.afl_colliding_edges);
    report["modules"] = modules.iter().zip(&summary.modules).map(module).collect();
    // JSON itself leaves DEL and the C1 controls raw, and terminals act on those.
    let mut printable = String::new();
    for character in format!("{report:#}").chars() {
        match character {
            '\u{7f}'..='\u{9f}' => printable += &format!("\\u{:04x}", u32::from(character)),
            _ => printable.push(character),
        }
    }
    writeln!(out, "{printable}")
}
