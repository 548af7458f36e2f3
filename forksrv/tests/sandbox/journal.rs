//! Undoing a run. The test stands in for a stopped target, and changes its files through `/proc`.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use forksrv::{Instance, Launch, Sandbox, SandboxKind};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use rustix::fs::{CWD, RenameFlags, renameat_with};

use crate::support::{every_kind, sandbox, shell, temporary};

struct Run(Instance);

impl Run {
    fn new(sandbox: &Sandbox) -> Self {
        Self(sandbox.spawn(&Launch::default()).unwrap())
    }

    fn scratch(&self) -> PathBuf {
        self.0.input_path().parent().unwrap().to_owned()
    }

    /// The test's way to a path of the target's.
    fn reach(&self, path: &Path) -> PathBuf {
        format!("/proc/{}/root{}", self.0.pid(), path.display()).into()
    }

    fn note_at(&mut self, dirfd: i32, path: impl AsRef<Path>) {
        let pid = self.0.pid();
        self.0.journal().note(pid, dirfd, path.as_ref().as_os_str().as_bytes());
    }

    fn note(&mut self, path: &Path) -> PathBuf {
        self.note_at(libc::AT_FDCWD, path);
        self.reach(path)
    }

    fn undo(&mut self) -> bool {
        self.0.journal().undo()
    }
}

fn populate(top: &Path) {
    fs::create_dir_all(top.join("a/a")).unwrap();
    for file in ["b", "a/b", "a/a/c"] {
        fs::write(top.join(file), file).unwrap();
    }
    symlink("a/b", top.join("c")).unwrap();
}

fn state(path: &Path) -> String {
    let found = path.symlink_metadata().unwrap();
    if found.is_symlink() {
        return format!("{:?}", path.read_link().unwrap());
    }
    if found.is_file() {
        return format!("{:o} {:?} {:?}", found.mode(), found.modified(), fs::read_to_string(path));
    }
    let mut entries: Vec<_> = path.read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    entries.sort();
    let entries = entries.iter().map(|entry| format!("{:?}: {}, ", entry.file_name().unwrap(), state(entry)));
    format!("{:o} [{}]", found.mode(), entries.collect::<String>())
}

/// Makes one random change, which may well fail.
fn change(run: &mut Run, top: &Path, random: &mut StdRng) -> std::io::Result<()> {
    let mut pick = || -> PathBuf {
        let depth = [1, 1, 1, 2, 2, 3][random.random_range(0..6)];
        (0..depth).map(|_| ["a", "b", "c", "d"][random.random_range(0..4)]).collect()
    };
    let (first, second) = (pick(), pick());
    let first = run.note(&top.join(first));
    match random.random_range(0..12) {
        0 => fs::write(first, "new"),
        1 => File::options().append(true).open(first)?.write_all(b"more"),
        2 => fs::remove_file(first),
        3 => fs::remove_dir(first),
        4 => fs::create_dir(first),
        5 => symlink(second, first),
        6 => fs::set_permissions(
            first,
            Permissions::from_mode([0o500, 0o700, 0o755][random.random_range(0..3)]),
        ),
        7 => File::open(first)?.set_modified(SystemTime::UNIX_EPOCH),
        8 => fs::hard_link(first, run.note(&top.join(second))),
        9 => fs::rename(first, run.note(&top.join(second))),
        10 => fs::rename(run.note(&top.join(second)), first),
        _ => Ok(renameat_with(CWD, first, CWD, run.note(&top.join(second)), RenameFlags::EXCHANGE)?),
    }
}

fn assert_round_trips(run: &mut Run, top: &Path, seed: u64) {
    let before = state(&run.reach(top));
    let mut random = StdRng::seed_from_u64(seed);
    let mut changed = 0;
    for round in 0..50 {
        for _ in 0..random.random_range(1..40) {
            let _ = change(run, top, &mut random);
        }
        changed += usize::from(state(&run.reach(top)) != before);
        assert!(run.undo(), "seed {seed}, round {round}");
        assert_eq!(state(&run.reach(top)), before, "seed {seed}, round {round}");
    }
    assert!(changed > 25);
}

#[test]
fn random_changes_in_scratch_are_undone() {
    for (seed, sandbox) in (0..).zip(every_kind(&shell("cat @@"))) {
        let mut run = Run::new(&sandbox);
        let top = run.scratch().join("top");
        populate(&run.reach(&top));
        assert_round_trips(&mut run, &top, seed);
    }
}

#[test]
fn random_changes_to_the_hosts_files_are_undone() {
    let Some(sandbox) = sandbox(&shell("cat @@"), SandboxKind::Namespaces) else { return };
    let top = temporary();
    populate(top.path());
    let before = state(top.path());
    for seed in 0..5 {
        assert_round_trips(&mut Run::new(&sandbox), top.path(), seed);
    }
    assert_eq!(state(top.path()), before);
}

#[test]
fn the_input_file_comes_back() {
    for sandbox in every_kind(&shell("cat @@")) {
        let mut run = Run::new(&sandbox);
        let (input, fd) = (run.0.input_path().to_owned(), run.0.input_file().as_raw_fd());
        for round in 0..4u8 {
            let path = run.note(&input);
            match round {
                0 | 2 => fs::remove_file(&path).unwrap(),
                _ => fs::rename(&path, run.note(&input.with_extension("gz"))).unwrap(),
            }
            assert!(run.undo());
            run.0.input_file().write_all_at(&[round], 0).unwrap();
            assert_eq!((fs::read(path).unwrap(), run.0.input_file().as_raw_fd()), (vec![round], fd));
        }
    }
}

#[test]
fn a_descriptor_stands_for_its_file() {
    for sandbox in every_kind(&shell("cat")) {
        let mut run = Run::new(&sandbox);
        let input = run.reach(run.0.input_path());
        let before = state(&input);
        for (dirfd, path) in [(0, ""), (libc::AT_FDCWD, "/dev/stdin"), (libc::AT_FDCWD, "/proc/self/fd/0")] {
            run.note_at(dirfd, path);
            fs::write(&input, "changed").unwrap();
            assert!(run.undo());
            assert_eq!(state(&input), before, "{path}");
        }
    }
}

#[test]
fn what_cannot_be_undone_is_reported() {
    for sandbox in every_kind(&shell("cat")) {
        let mut run = Run::new(&sandbox);
        let directory = run.note(&run.scratch().join("new"));
        fs::create_dir_all(directory.join("not noted")).unwrap();
        assert!(!run.undo());

        let mut run = Run::new(&sandbox);
        let stdin = run.0.input_path().to_owned();
        fs::remove_file(run.note(&stdin)).unwrap();
        assert!(!run.undo());
    }
}

#[test]
fn a_link_planted_after_a_note_does_not_lead_out() {
    for sandbox in every_kind(&shell("cat @@")) {
        for name in ["b", "new"] {
            let outside = temporary();
            fs::write(outside.path().join(name), "the host's").unwrap();
            let before = state(outside.path());
            let mut run = Run::new(&sandbox);
            let top = run.scratch().join("top");
            populate(&run.reach(&top));
            run.note(&top.join(name));
            fs::remove_dir_all(run.reach(&top)).unwrap();
            symlink(outside.path(), run.reach(&top)).unwrap();
            let _ = run.undo();
            assert_eq!(state(outside.path()), before);
        }
    }
}
