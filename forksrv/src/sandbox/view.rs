//! Plans the file system that a target sees in its mount namespace: the host's, under a throw-away layer.
//!
//! In a user namespace the kernel refuses an overlay of a directory that has mounts beneath it. Such a
//! directory is rebuilt on a tmpfs, and each of its entries is treated in turn.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, OsString};
use std::ops::Bound::{Excluded, Unbounded};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{Access, access};
use rustix::mount::MountFlags;

use super::command::c_string;
use super::scratch::{self, SCRATCH_BYTES, Scratch, WRITABLE_BYTES, WRITABLE_FILES};
use super::service::ServiceFiles;
use super::step::{NO_DEVICES_OR_SETUID, Step};
use crate::{Error, Root};

/// Where the new root is built. Covering `/proc` hides nothing that the view shows.
const STAGE: &str = "/proc";
const ROOT: &str = "/proc/root";

const SHARED_MEMORY: &str = "/dev/shm";
const DEVICE_LINKS: [(&str, &str); 4] = [
    ("/dev/fd", "/proc/self/fd"),
    ("/dev/stdin", "/proc/self/fd/0"),
    ("/dev/stdout", "/proc/self/fd/1"),
    ("/dev/stderr", "/proc/self/fd/2"),
];
/// File systems that show the kernel's state, or that mount others when entered. They appear empty.
#[rustfmt::skip]
const HIDDEN_TYPES: [&str; 16] = [
    "autofs", "binfmt_misc", "bpf", "cgroup", "cgroup2", "configfs", "debugfs", "devpts", "devtmpfs",
    "mqueue", "nsfs", "proc", "rpc_pipefs", "securityfs", "sysfs", "tracefs",
];

struct Planner<'a> {
    steps: Vec<Step>,
    root: &'a Root,
    /// Each mount point, and whether its contents are hidden.
    mounts: BTreeMap<PathBuf, bool>,
    /// Directories made in the layer beforehand. The kernel cannot copy one up whose owner has no id in the
    /// namespace, which would keep an ordinary user from writing anywhere beneath it.
    prepared: BTreeSet<&'a Path>,
    service: &'a ServiceFiles,
    input: &'a Path,
    layers: usize,
}

/// The steps that build the view and enter it, with `input` as an empty file and `places` writable as
/// far as they are on the host. All paths are the target's, absolute and free of symbolic links.
pub(super) fn plan(
    root: &Root,
    places: &[PathBuf],
    service: &ServiceFiles,
    input: &Path,
) -> Result<Vec<Step>, Error> {
    let table = std::fs::read("/proc/self/mountinfo").map_err(Error::setup("read /proc/self/mountinfo"))?;
    let mounts = table.split(|&byte| byte == b'\n').filter_map(parse_mount);
    let mut planner = Planner {
        steps: vec![Step::MakeMountsPrivate],
        root,
        mounts: mounts.filter_map(|(point, hidden)| Some((root.inside(&point)?, hidden))).collect(),
        prepared: places
            .iter()
            .chain(&service.writable)
            .map(|place| &**place)
            .chain(service.hidden.iter().filter_map(|file| file.parent()))
            .chain(input.parent())
            .flat_map(Path::ancestors)
            .collect(),
        service,
        input,
        layers: 0,
    };
    planner.mount(STAGE.into(), c"tmpfs", MountFlags::empty(), &tmpfs_limits(WRITABLE_BYTES))?;
    planner.rebuild(Path::new("/"))?;
    // An image often comes without it.
    if root.on_host(Path::new("/tmp")).symlink_metadata().is_err()
        && !planner.prepared.contains(Path::new("/tmp"))
    {
        planner.make_dir(&staged("/tmp"), 0o1777)?;
    }
    planner.add_devices()?;
    planner.add_kernel_views()?;
    planner.add_scratch()?;
    planner.steps.push(Step::EnterRoot(c_string(ROOT)?));
    Ok(planner.steps)
}

fn tmpfs_limits(bytes: usize) -> String {
    format!("size={bytes},nr_inodes={WRITABLE_FILES},mode=755")
}

/// The mount point in a line of `mountinfo`, and whether its type is hidden.
fn parse_mount(line: &[u8]) -> Option<(PathBuf, bool)> {
    let mut fields = line.split(|&byte| byte == b' ');
    let mut pieces = fields.nth(4)?.split(|&byte| byte == b'\\');
    let mut point = pieces.next()?.to_vec();
    for piece in pieces {
        let (octal, rest) = piece.split_at_checked(3)?;
        point.push(u8::from_str_radix(str::from_utf8(octal).ok()?, 8).ok()?);
        point.extend(rest);
    }
    let fs_type = fields.skip_while(|field| field != b"-").nth(1)?;
    Some((OsString::from_vec(point).into(), HIDDEN_TYPES.iter().any(|hidden| hidden.as_bytes() == fs_type)))
}

/// Where `path` of the view is while it is being built.
fn staged(path: impl AsRef<Path>) -> PathBuf {
    Path::new(ROOT).join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref()))
}

/// Where `path` is in `backing`, which stands for the directory `host`, if it lies beneath that.
fn beneath(path: &Path, host: &Path, backing: &Path) -> Option<PathBuf> {
    Some(backing.join(path.strip_prefix(host).ok().filter(|_| path != host)?))
}

impl Planner<'_> {
    fn mount(
        &mut self,
        path: PathBuf,
        fs_type: &'static CStr,
        flags: MountFlags,
        options: &str,
    ) -> Result<(), Error> {
        let flags = flags | NO_DEVICES_OR_SETUID;
        self.steps.push(Step::Mount { path: c_string(path)?, fs_type, flags, options: c_string(options)? });
        Ok(())
    }

    fn make_dir(&mut self, path: &Path, mode: u32) -> Result<(), Error> {
        self.steps.push(Step::MakeDir { path: c_string(path)?, mode });
        Ok(())
    }

    /// Makes a stand-in for the directory `host`. The user owns it, so the owner gets the user's rights.
    fn imitate(&mut self, host: &Path, path: &Path) -> Result<(), Error> {
        let real = self.root.on_host(host);
        let Ok(metadata) = real.metadata() else { return self.make_dir(path, 0o755) };
        let rights = [(Access::READ_OK, 0o400), (Access::WRITE_OK, 0o200), (Access::EXEC_OK, 0o100)];
        let is_open = self.input.parent() == Some(host) || self.service.writable.contains(host);
        let granted = rights.into_iter().filter(|&(right, _)| is_open || access(&real, right).is_ok());
        self.make_dir(path, granted.fold(metadata.mode() & 0o1077, |mode, (_, bit)| mode | bit))
    }

    /// Makes what must be in the directory `host` beforehand in `backing`, which stands for it.
    fn prepare(&mut self, host: &Path, backing: &Path) -> Result<(), Error> {
        let beneath = |path| beneath(path, host, backing);
        for directory in self.prepared.clone() {
            if let Some(path) = beneath(directory) {
                self.imitate(directory, &path)?;
            }
        }
        if let Some(path) = beneath(self.input) {
            self.steps.push(Step::MakeFile { path: c_string(path)? });
        }
        Ok(())
    }

    fn show_directory(&mut self, host: &Path) -> Result<(), Error> {
        let next_mount = self.mounts.range::<Path, _>((Excluded(host), Unbounded)).next();
        if next_mount.is_some_and(|(point, _)| point.starts_with(host)) {
            return self.rebuild(host);
        }
        if self.mounts.get(host) == Some(&true) {
            return self.make_dir(&staged(host), 0o755);
        }
        // An empty directory needs no mount, and one that cannot be entered shows nothing.
        let real = self.root.on_host(host);
        let is_empty = real.read_dir().is_ok_and(|mut entries| entries.next().is_none());
        if is_empty || access(&real, Access::EXEC_OK).is_err() {
            self.imitate(host, &staged(host))?;
            return self.prepare(host, &staged(host));
        }
        self.layers += 1;
        let [upper, work] = ["upper", "work"].map(|role| format!("{STAGE}/{role}{}", self.layers));
        self.make_dir(&staged(host), 0o755)?;
        self.make_dir(work.as_ref(), 0o700)?;
        self.imitate(host, upper.as_ref())?;
        self.prepare(host, upper.as_ref())?;
        for path in self.service.hidden.iter().filter_map(|file| beneath(file, host, upper.as_ref())) {
            self.steps.push(Step::Whiteout { path: c_string(path)? }.optional());
        }
        let options = c_string(format!("lowerdir=.,upperdir={upper},workdir={work},userxattr"))?;
        self.steps.push(Step::Overlay { path: c_string(staged(host))?, host: c_string(real)?, options });
        // The overlay would look for each name in the host's directory too, and be refused.
        for closed in &self.service.closed {
            if let Some(with) = beneath(closed, host, upper.as_ref()) {
                self.steps
                    .push(Step::Cover { path: c_string(staged(closed))?, with: c_string(with)? }.optional());
            }
        }
        Ok(())
    }

    fn rebuild(&mut self, host: &Path) -> Result<(), Error> {
        self.imitate(host, &staged(host))?;
        let listed = self
            .root
            .on_host(host)
            .read_dir()
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| host.join(entry.file_name()));
        let needed = self.prepared.iter().chain([&self.input]).filter(|path| path.parent() == Some(host));
        let entries: BTreeSet<_> = listed.chain(needed.map(|path| path.to_path_buf())).collect();
        for entry in entries {
            let path = c_string(staged(&entry))?;
            if ["/dev", "/proc", "/sys", scratch::IN_VIEW].iter().any(|own| entry == Path::new(own)) {
                continue;
            } else if entry == self.input {
                self.steps.push(Step::MakeFile { path });
            } else if self.service.hidden.contains(&entry) {
                continue;
            } else if self.mounts.get(&entry) == Some(&true) && !self.prepared.contains(&*entry) {
                self.make_dir(&staged(&entry), 0o755)?;
            } else {
                let real = self.root.on_host(&entry);
                match real.symlink_metadata() {
                    Ok(found) if found.is_dir() => self.show_directory(&entry)?,
                    Ok(found) if found.is_file() => self.bind(&real, &entry, false)?,
                    Ok(_) => {
                        // Sockets, FIFOs and devices are left out.
                        if let Ok(to) = real.read_link() {
                            self.steps.push(Step::Symlink { path, to: c_string(to)? });
                        }
                    }
                    Err(_) if self.prepared.contains(&*entry) => self.show_directory(&entry)?,
                    Err(_) => {}
                }
            }
        }
        Ok(())
    }

    fn bind(&mut self, host: &Path, seen_as: &Path, devices: bool) -> Result<(), Error> {
        let path = c_string(staged(seen_as))?;
        self.steps.push(Step::MakeFile { path: path.clone() });
        self.steps.push(Step::BindReadOnly { path, host: c_string(host)?, devices });
        Ok(())
    }

    fn add_devices(&mut self) -> Result<(), Error> {
        self.make_dir(&staged("/dev"), 0o755)?;
        for device in super::HARMLESS_DEVICES {
            self.bind(device.as_ref(), device.as_ref(), true)?;
        }
        for (link, to) in DEVICE_LINKS {
            self.steps.push(Step::Symlink { path: c_string(staged(link))?, to: c_string(to)? });
        }
        // The host's shared memory shows only if the user works there.
        if self.prepared.contains(Path::new(SHARED_MEMORY)) {
            self.show_directory(SHARED_MEMORY.as_ref())
        } else {
            self.make_dir(&staged(SHARED_MEMORY), 0o1777)
        }
    }

    /// Both are read-only as a whole: user 0 needs no capability to write or chmod much of what they hold.
    fn add_kernel_views(&mut self) -> Result<(), Error> {
        let flags = MountFlags::RDONLY | MountFlags::NOEXEC;
        self.make_dir(&staged("/proc"), 0o555)?;
        // Init shares the fuzzer's memory, so it stays out of sight.
        self.mount(staged("/proc"), c"proc", flags, "hidepid=ptraceable")?;
        self.make_dir(&staged("/sys"), 0o555)?;
        self.mount(staged("/sys"), c"sysfs", flags, "")?;
        // A container that masks parts of its own /sys forbids another.
        let sysfs = self.steps.pop().map(Step::optional);
        self.steps.extend(sysfs);
        Ok(())
    }

    /// A tmpfs of its own, so that a full layer leaves room for the input.
    fn add_scratch(&mut self) -> Result<(), Error> {
        let (scratch, path) = (Scratch::InView, staged(scratch::IN_VIEW));
        self.make_dir(&path, 0o755)?;
        self.mount(path.clone(), c"tmpfs", MountFlags::empty(), &tmpfs_limits(SCRATCH_BYTES))?;
        self.make_dir(&staged(scratch.temporary()), 0o1777)?;
        self.prepare(scratch.path(), &path)
    }
}
