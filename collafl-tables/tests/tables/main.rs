//! Tests through the public interface, on a sample that they compile.

mod damage;
mod libraries;
mod objdump;
mod recovery;
mod sharing;
mod survey;

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use collafl_tables::{Cache, Edge, Location, ModuleId, SlotMap};
use tempfile::TempDir;

/// A temporary folder for compiled files and a cache.
struct Scratch(TempDir);

impl Scratch {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) -> PathBuf {
        fs::write(self.path(name), bytes).unwrap();
        self.path(name)
    }

    /// Builds `source` in this folder with a command such as `cc -O2`.
    fn compile(&self, name: &str, source: &str, command: &str) -> PathBuf {
        let source = self.write("source.c", source);
        let (compiler, flags) = command.split_once(' ').unwrap();
        let mut command = Command::new(compiler);
        output(
            command.current_dir(self.0.path()).arg(source).args(flags.split_whitespace()).args(["-o", name]),
        );
        self.path(name)
    }

    fn sample(&self, name: &str, command: &str) -> PathBuf {
        self.compile(name, include_str!("sample.c"), command)
    }

    fn cache(&self) -> Cache {
        Cache::in_folder(self.path("cache"))
    }

    fn open(&self, modules: &[&Path]) -> SlotMap {
        SlotMap::open_in(self.cache(), modules).unwrap()
    }
}

fn output(command: &mut Command) -> String {
    let output = command.env("LC_ALL", "C").output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

fn tool(command: &str, file: impl AsRef<OsStr>) -> String {
    let mut words = command.split(' ');
    output(Command::new(words.next().unwrap()).args(words).arg(file))
}

/// The edge of every used slot, having checked that each leads back to its slot and so that none is shared.
fn edges_by_slot(map: &mut SlotMap) -> Vec<Edge> {
    let edges: Vec<_> = (0..map.edge_count() as u32).map(|slot| map.edge(slot).unwrap()).collect();
    for (&edge, slot) in edges.iter().zip(0..) {
        assert_eq!(map.slot(edge), slot, "{edge:?}");
    }
    assert_eq!(map.edge(edges.len() as u32), None);
    edges
}

/// An edge that no table holds: it starts in the ELF header.
fn run_time_edge(number: u64) -> Edge {
    Edge {
        from: Location { module: ModuleId(0), offset: 1 },
        to: Location { module: ModuleId(0), offset: number },
    }
}
