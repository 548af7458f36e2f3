//! A target reaches nothing outside. All that it aims at here was made by the test.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpListener, UdpSocket};
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener};
use std::path::Path;
use std::process::{Command, Stdio};

use forksrv::{Error, Sandbox, SandboxKind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{CWD, FileType, Mode, mknodat};

use crate::support::{compile, confining, output, sandbox, shell, target, temporary};

const VANDAL: &str = r#"
int main(int argc, char **argv) {
    CHECK(chdir(argv[1]) == 0);
    char text[5] = "";
    CHECK(read(open("overwrite", O_RDONLY), text, 4) == 4 && !strcmp(text, "kept"));
    write(open("overwrite", O_WRONLY), "lost", 4);
    truncate("truncate", 0);
    unlink("delete");
    rename("rename", "renamed");
    chmod("chmod", 0777);
    fchmod(open("fchmod", O_RDONLY), 0777);
    utime("touch", &(struct utimbuf){1, 1});
    setxattr("xattr", "user.x", "x", 1, 0);
    creat("new", 0644);
    mkdir("directory", 0755);
    write(open("fifo", O_WRONLY | O_NONBLOCK), "x", 1);
    char *inside;
    asprintf(&inside, "%s/link", getenv("TMPDIR"));
    link("link", inside);
    write(open(inside, O_WRONLY), "lost", 4);
}"#;
const FILES: [&str; 9] =
    ["overwrite", "truncate", "delete", "rename", "chmod", "fchmod", "touch", "xattr", "link"];

/// Any change to a file moves its change time.
fn state(directory: &Path) -> Vec<String> {
    let describe = |entry: fs::DirEntry| {
        let found = entry.metadata().unwrap();
        let content = found.is_file().then(|| fs::read_to_string(entry.path()).unwrap());
        format!("{:?}", (entry.file_name(), content, found.mode(), found.mtime(), found.ctime_nsec()))
    };
    let mut state: Vec<_> = directory.read_dir().unwrap().map(|entry| describe(entry.unwrap())).collect();
    state.sort();
    state
}

/// Runs `attempt` in each kind. It tells whether the target got through, as it must with no sandbox.
fn assert_confined(attempt: impl Fn(SandboxKind) -> Option<bool>) {
    for kind in [SandboxKind::Namespaces, SandboxKind::Landlock, SandboxKind::None] {
        assert_ne!(attempt(kind), Some(kind != SandboxKind::None), "{kind}");
    }
}

#[test]
fn files_outside_stay_as_they_are() {
    let build = temporary();
    let vandal = compile(build.path(), "vandal", VANDAL, &[]);
    assert_confined(|kind| {
        let victims = temporary();
        for name in FILES {
            fs::write(victims.path().join(name), "kept").unwrap();
        }
        let fifo = victims.path().join("fifo");
        mknodat(CWD, &fifo, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
        let mut fifo = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(fifo).unwrap();
        let before = state(victims.path());
        output(&sandbox(&target(&vandal, &[&victims.path()]), kind)?, b"");
        Some(state(victims.path()) != before || fifo.read(&mut [0]).unwrap() != 0)
    });
}

const CALLER: &str = r#"
void call(int family, int type, void *address, int len) {
    int fd = socket(family, type, 0), pair[2];
    if (fd < 0 && socketpair(family, type, 0, pair) == 0) fd = pair[0];
    if (type == SOCK_STREAM) connect(fd, address, len); else sendto(fd, "x", 1, 0, address, len);
}
int main(int argc, char **argv) {
    CHECK(chdir(argv[1]) == 0);
    call(AF_UNIX, SOCK_STREAM, &(struct sockaddr_un){AF_UNIX, "stream"}, sizeof(struct sockaddr_un));
    call(AF_UNIX, SOCK_DGRAM, &(struct sockaddr_un){AF_UNIX, "datagram"}, sizeof(struct sockaddr_un));
    struct sockaddr_un abstract = {AF_UNIX};
    strcpy(abstract.sun_path + 1, argv[1]);
    call(AF_UNIX, SOCK_STREAM, &abstract, 3 + strlen(argv[1]));
    call(AF_INET, SOCK_STREAM, &(struct sockaddr_in){AF_INET, htons(atoi(argv[2])), htonl(INADDR_LOOPBACK)}, 16);
    call(AF_INET, SOCK_DGRAM, &(struct sockaddr_in){AF_INET, htons(atoi(argv[3])), htonl(INADDR_LOOPBACK)}, 16);
}"#;

#[test]
fn sockets_outside_cannot_be_reached() {
    let build = temporary();
    let caller = compile(build.path(), "caller", CALLER, &[]);
    assert_confined(|kind| {
        let directory = temporary();
        let name = SocketAddr::from_abstract_name(directory.path().to_str().unwrap()).unwrap();
        let stream = UnixListener::bind(directory.path().join("stream")).unwrap();
        let datagram = UnixDatagram::bind(directory.path().join("datagram")).unwrap();
        let nameless = UnixListener::bind_addr(&name).unwrap();
        let (tcp, udp) = (TcpListener::bind("127.0.0.1:0").unwrap(), UdpSocket::bind("127.0.0.1:0").unwrap());
        let ports = [tcp.local_addr(), udp.local_addr()].map(|address| address.unwrap().port().to_string());
        output(&sandbox(&target(&caller, &[&directory.path(), &ports[0], &ports[1]]), kind)?, b"");

        let sockets = [stream.as_fd(), datagram.as_fd(), nameless.as_fd(), tcp.as_fd(), udp.as_fd()];
        let mut events = sockets.map(|socket| PollFd::from_borrowed_fd(socket, PollFlags::IN));
        Some(poll(&mut events, Some(&Timespec::default())).unwrap() != 0)
    });
}

#[test]
fn processes_outside_cannot_be_signalled() {
    assert_confined(|kind| {
        let mut outsider = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
        let ran =
            sandbox(&shell(&format!("kill -KILL {} || :", outsider.id())), kind).map(|it| output(&it, b""));
        let survived = outsider.wait().unwrap().success();
        ran.map(|_| !survived)
    });
}

/// Init shares the fuzzer's memory.
#[test]
fn init_cannot_be_looked_into() {
    let build = temporary();
    let source = r#"int main(void) {
        char byte, path[32];
        struct iovec local = {&byte, 1}, remote = {0, 1};
        CHECK(process_vm_readv(getppid(), &local, 1, &remote, 1, 0) < 0 && errno == EPERM);
        sprintf(path, "/proc/%d/mem", getppid());
        CHECK(open(path, O_RDONLY) < 0);
    }"#;
    for sandbox in confining(&target(compile(build.path(), "peek", source, &[]), &[])) {
        output(&sandbox, b"");
    }
}

#[test]
fn the_kernels_files_are_read_only_and_the_network_is_private() {
    let build = temporary();
    let source = r#"int main(void) {
        struct statvfs mount;
        for (char **path = (char *[]){"/proc", "/proc/sys", "/sys", "/dev/null", 0}; *path; path++)
            CHECK(statvfs(*path, &mount) == 0 && mount.f_flag & ST_RDONLY);
        CHECK(getpid() == 2 && getsid(0) == 2 && access("/proc/1", F_OK) < 0);
        CHECK(access("/dev/tty", F_OK) < 0 && write(open("/dev/null", O_WRONLY), "x", 1) == 1);
        struct sockaddr_in low_port = {AF_INET, htons(80), htonl(INADDR_LOOPBACK)};
        int server = socket(AF_INET, SOCK_STREAM, 0);
        CHECK(bind(server, &low_port, 16) == 0 && listen(server, 1) == 0);
        CHECK(connect(socket(AF_INET, SOCK_STREAM, 0), &low_port, 16) == 0);
    }"#;
    let program = compile(build.path(), "look", source, &[]);
    if let Some(sandbox) = sandbox(&target(program, &[]), SandboxKind::Namespaces) {
        output(&sandbox, b"");
    }
}

#[test]
fn writes_land_in_a_layer_of_the_instance() {
    let directory = temporary();
    let name = directory.path().file_name().unwrap().to_str().unwrap();
    let script = format!(
        "for at in {}/new /tmp/{name}.new /var/tmp/{name} /dev/shm/{name} {name} $TMPDIR/new; do
            test ! -e $at; echo written > $at; cat $at
        done",
        directory.path().display()
    );
    let Some(sandbox) = sandbox(&shell(&script), SandboxKind::Namespaces) else { return };
    for _ in 0..2 {
        assert_eq!(output(&sandbox, b""), "written\n".repeat(6));
    }
    assert!(!Path::new(name).exists() && state(directory.path()).is_empty());
}

/// Picks a sandbox on a thread where each of `calls` fails.
fn pick_without(calls: &[i64]) -> Result<Sandbox, Error> {
    let instruction = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut program = Vec::new();
    for &call in calls {
        // `clone` is refused only for a user namespace.
        let (test, bits) = match call {
            libc::SYS_clone => (libc::BPF_JSET, libc::CLONE_NEWUSER as u32),
            _ => (libc::BPF_JGE, 0),
        };
        program.extend([
            instruction(libc::BPF_LD | libc::BPF_ABS, 0, 0),
            instruction(libc::BPF_JMP | libc::BPF_JEQ, 3, call as u32),
            instruction(libc::BPF_LD | libc::BPF_ABS, 0, 16),
            instruction(libc::BPF_JMP | test, 1, bits),
            instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        ]);
    }
    program.push(instruction(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW));
    let pick = move || {
        rustix::thread::set_no_new_privs(true).unwrap();
        let filter = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
        // SAFETY: the filter points to as many instructions as it says.
        assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &filter) }, 0);
        Sandbox::new(&shell(":"))
    };
    std::thread::spawn(pick).join().unwrap()
}

#[test]
fn the_best_kind_that_works_is_taken() {
    if sandbox(&shell(":"), SandboxKind::Namespaces).is_some() {
        assert_eq!(pick_without(&[]).unwrap().kind(), SandboxKind::Namespaces);
    }
    if sandbox(&shell(":"), SandboxKind::Landlock).is_some() {
        assert_eq!(pick_without(&[libc::SYS_clone]).unwrap().kind(), SandboxKind::Landlock);
        // Ubuntu's AppArmor grants the namespace, and then nothing in it.
        assert_eq!(pick_without(&[libc::SYS_mount]).unwrap().kind(), SandboxKind::Landlock);
    }
    let refusal =
        pick_without(&[libc::SYS_clone, libc::SYS_landlock_create_ruleset]).unwrap_err().to_string();
    for part in ["cannot create namespaces", "cannot use Landlock", "--no-sandbox"] {
        assert!(refusal.contains(part), "{refusal}");
    }
}

#[test]
fn a_fifo_outside_cannot_be_drained_and_its_neighbours_can_be_read() {
    assert_confined(|kind| {
        let directory = temporary();
        let [fifo, file] = ["fifo", "file"].map(|name| directory.path().join(name));
        mknodat(CWD, &fifo, FileType::Fifo, Mode::RUSR | Mode::WUSR, 0).unwrap();
        fs::write(&file, "kept").unwrap();
        let mut ends =
            File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(&fifo).unwrap();
        ends.write_all(b"x").unwrap();
        let script = r#"dd if="$0" iflag=nonblock count=1 of=/dev/null || :; cat "$1""#;
        assert_eq!(output(&sandbox(&target("sh", &[&"-c", &script, &fifo, &file]), kind)?, b""), "kept");
        Some(ends.read(&mut [0]).is_err())
    });
}

/// The kernel stacks at most two overlays, and a read-only mount in place of the third would let calls through.
#[test]
fn a_socket_where_no_layer_fits_cannot_be_reached() {
    const NAME: &str = "confinement::a_socket_where_no_layer_fits_cannot_be_reached";
    const STACK: &str = r#"cd "$0" && mount -t tmpfs none . && cd "$0" && mkdir 0 1 2 u1 u2 w1 w2 &&
        mount -t overlay -o lowerdir=0,upperdir=u1,workdir=w1,userxattr none 1 &&
        mount -t overlay -o lowerdir=1,upperdir=u2,workdir=w2,userxattr none 2 && STACKED="$0/2" exec "$@""#;
    let build = temporary();
    let Some(stacked) = std::env::var_os("STACKED") else {
        let inside = || {
            let mut command = Command::new("unshare");
            command.args(["-Urm", "sh", "-c", STACK]).arg(build.path());
            command
        };
        if !inside().arg("true").status().is_ok_and(|status| status.success()) {
            return writeln!(std::io::stderr(), "SKIPPED: overlays cannot be stacked here").unwrap();
        }
        let output = inside().arg(std::env::current_exe().unwrap()).args(["--exact", NAME]).output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    };
    let listener = UnixListener::bind(Path::new(&stacked).join("stream")).unwrap();
    let source = r#"int main(int argc, char **argv) {
        CHECK(chdir(argv[1]) == 0 && access("stream", F_OK) == 0);
        connect(socket(AF_UNIX, SOCK_STREAM, 0), &(struct sockaddr_un){AF_UNIX, "stream"}, sizeof(struct sockaddr_un));
    }"#;
    match Sandbox::new(&target(compile(build.path(), "caller", source, &[]), &[&stacked])) {
        Err(Error::NoSandbox { .. }) => {}
        sandbox => drop(output(&sandbox.unwrap(), b"")),
    }
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}
