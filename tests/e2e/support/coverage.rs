//! Coverage by edge rather than by slot, so that any two sources can be compared.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use forksrv::Executor;

use super::command::{files_in, ptfuzz};
use super::folder;
use super::mode::Mode;
use super::run::Subject;

/// A module's file name and an offset from its lowest mapped address.
pub type Place = (String, u64);

/// The recorded count of each edge.
pub type Edges = BTreeMap<(Place, Place), u8>;

/// The edges of the executor's last run.
pub fn last_run(executor: &Executor) -> Edges {
    let slots = executor.slots();
    let edges = executor.hits().iter().map(|hit| {
        let edge = slots.edge(hit.slot).expect("a hit slot belongs to an edge");
        let [from, to] =
            [edge.from, edge.to].map(|end| (slots.module_name(end.module).to_owned(), end.offset));
        ((from, to), hit.count)
    });
    edges.collect()
}

/// What one `ptfuzz showmap --edges` prints for each of `inputs`.
pub fn showmap(subject: &Subject, mode: Mode, inputs: &[&[u8]]) -> Vec<Edges> {
    let (corpus, output) = (folder(), folder());
    for (index, input) in inputs.iter().enumerate() {
        fs::write(corpus.path().join(format!("{index:04}")), input).unwrap();
    }
    let maps = output.path().join("maps");
    let mut command = ptfuzz();
    command.args(["showmap", "-q", "--edges", "-t", "30000"]).args(mode.options());
    command.arg("-i").arg(corpus.path()).arg("-o").arg(&maps);
    for (name, value) in &subject.target.env {
        command.arg("--env").arg(format!("{}={}", name.display(), value.display()));
    }
    super::sample::succeed(command.arg("--").arg(&subject.target.program).args(&subject.target.args));

    let files = files_in(&maps);
    assert_eq!(files.len(), inputs.len());
    files.iter().map(|map| fs::read_to_string(map).unwrap().lines().map(parse_edge).collect()).collect()
}

fn parse_edge(line: &str) -> ((Place, Place), u8) {
    let place = |text: &str| {
        let (module, offset) = text.rsplit_once("+0x").unwrap();
        (module.to_owned(), u64::from_str_radix(offset, 16).unwrap())
    };
    let [from, to, count] = line.split(' ').collect::<Vec<_>>()[..] else { panic!("bad line {line:?}") };
    ((place(from), place(to)), count.parse().unwrap())
}

/// The first few edges whose counts differ, one to a line; empty if there are none.
pub fn differences(found: &Edges, expected: &Edges) -> String {
    let all: BTreeSet<_> = found.keys().chain(expected.keys()).collect();
    let differing = all.into_iter().filter(|edge| found.get(edge) != expected.get(edge));
    let lines = differing.take(20).map(|edge @ ((from_module, from), (to_module, to))| {
        let [found, expected] = [found, expected].map(|edges| edges.get(edge).unwrap_or(&0));
        format!("{from_module}+{from:#x} {to_module}+{to:#x}: {found}, expected {expected}\n")
    });
    lines.collect()
}
