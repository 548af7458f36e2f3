//! What a target starts with, and what is left when it ends.

use std::assert_matches;
use std::fs;
use std::io::{BufRead, BufReader, Read, pipe};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use forksrv::{Error, Instance, Launch, Sandbox, SandboxKind, Target};
use nix::sys::ptrace;

use crate::support::{compile, every_kind, output, sandbox, shell, target, temporary};

fn release(instance: &Instance) {
    ptrace::detach(instance.pid(), None).unwrap();
}

#[test]
fn a_target_starts_clean() {
    let build = temporary();
    let source = r#"int main(int argc, char **argv) {
        sigset_t blocked;
        struct rlimit core;
        struct stat input;
        CHECK(sigprocmask(0, 0, &blocked) == 0 && sigisemptyset(&blocked));
        CHECK(signal(SIGPIPE, SIG_DFL) == SIG_DFL && getsid(0) == getpid());
        CHECK(getrlimit(RLIMIT_CORE, &core) == 0 && core.rlim_max <= 1);
        for (int fd = 3; fd < 1024; fd++) CHECK((fcntl(fd, F_GETFD) == 0) == (fd == 7 || fd == 1020));
        CHECK(fstat(0, &input) == 0 && S_ISREG(input.st_mode) && input.st_size == 5 && input.st_nlink == 1);
        CHECK((fcntl(0, F_GETFL) & O_ACCMODE) == O_RDONLY);
        CHECK(getenv("LD_BIND_NOW") && !strcmp(getenv("ADDED"), "a=b"));
        CHECK(strstr(getenv("ASAN_OPTIONS"), ":symbolize=1:abort_on_error=1"));
        dprintf(1020, "%s ", strrchr(argv[0], '/') - 1);
        dprintf(7, "%d", sched_getcpu());
        return 42;
    }"#;
    compile(build.path(), "clean", source, &[]);
    let env = vec![("ADDED".into(), "a=b".into()), ("ASAN_OPTIONS".into(), "symbolize=1".into())];
    let _not_close_on_exec = rustix::io::dup(std::io::stderr()).unwrap();
    let cpu = rustix::thread::sched_getcpu();
    for sandbox in every_kind(&Target { env, ..target(build.path().join("./clean"), &[]) }) {
        let (mut reader, writer) = pipe().unwrap();
        let extra_fds = &[(writer.as_fd(), 1020), (writer.as_fd(), 7)];
        let launch = Launch { stderr: Some(writer.as_fd()), extra_fds, cpu: Some(cpu), ..Launch::default() };
        let mut instance = sandbox.spawn(&launch).unwrap();
        drop(writer);
        instance.input_file().write_all_at(b"hello", 0).unwrap();
        release(&instance);
        let mut text = String::new();
        reader.read_to_string(&mut text).unwrap();
        assert_eq!((text, instance.wait().code()), (format!("./clean {cpu}"), Some(42)));
    }
}

#[test]
fn the_first_instruction_has_not_run() {
    let build = temporary();
    let source = r#"asm(".globl _start; _start: mov %eax, %edi; mov $60, %eax; syscall");"#;
    for sandbox in every_kind(&target(compile(build.path(), "bare", source, &["-nostdlib", "-static"]), &[]))
    {
        let mut instance = sandbox.spawn(&Launch::default()).unwrap();
        let registers = ptrace::getregs(instance.pid()).unwrap();
        ptrace::setregs(instance.pid(), libc::user_regs_struct { rax: 7, ..registers }).unwrap();
        ptrace::cont(instance.pid(), None).unwrap();
        assert_eq!(instance.wait().code(), Some(7));
    }
}

#[test]
fn instances_live_side_by_side() {
    for sandbox in every_kind(&shell("kill -$(cat @@) $$")) {
        let instances = [libc::SIGTERM, libc::SIGUSR1].map(|signal| {
            let instance = sandbox.spawn(&Launch::default()).unwrap();
            write_input(&instance, &signal.to_string());
            (instance, signal)
        });
        assert_eq!(
            instances[0].0.input_path().as_os_str().len(),
            instances[1].0.input_path().as_os_str().len()
        );
        for (mut instance, signal) in instances {
            release(&instance);
            assert_eq!(instance.wait().signal(), Some(signal));
        }
    }
}

fn write_input(instance: &Instance, text: &str) {
    instance.input_file().write_all_at(text.as_bytes(), 0).unwrap();
}

#[test]
fn the_input_has_its_extension() {
    for sandbox in every_kind(&Target { extension: Some("tar.gz".into()), ..shell("basename @@; cat @@ -") })
    {
        assert_eq!(output(&sandbox, b"data"), "input.tar.gz\ndata");
    }
}

#[test]
fn a_fixed_input_path_never_touches_the_real_file() {
    let directory = temporary();
    let real = directory.path().join("real.conf");
    fs::write(&real, "real").unwrap();
    let absent = directory.path().join("not/there");
    for path in [&real, &absent, Path::new("/etc/passwd"), Path::new("/new"), Path::new("/dev/shm/new/file")]
    {
        let input_path = Some(path.to_owned());
        for sandbox in every_kind(&Target { input_path: input_path.clone(), ..target("cat", &[&path]) }) {
            assert_eq!(output(&sandbox, b"input"), "input");
        }
        let hidden = Target { input_path, ..shell(&format!("cat {}", path.display())) };
        if let Some(sandbox) = sandbox(&hidden, SandboxKind::Namespaces) {
            assert_eq!(output(&sandbox, b"input"), "input");
        }
        let refusal = Sandbox::with_kind(&hidden, SandboxKind::None);
        assert_matches!(refusal, Err(Error::InputPathNeedsNamespaces(_)));
    }
    assert_eq!((fs::read(real).unwrap(), absent.exists()), (b"real".to_vec(), false));
}

/// Leaves a daemon that holds stdout, and a directory that nobody may enter.
const UNTIDY: &str = "mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a; (setsid sleep 1000 &); echo at @@; sleep 1000";

/// The target's report of its input path. Reading on ends only when all its processes have.
fn await_untidy(reader: &mut impl BufRead) -> String {
    reader.lines().find_map(|line| Some(line.unwrap().split_once("at /")?.1.to_owned())).unwrap()
}

#[test]
fn dropping_an_instance_leaves_nothing() {
    for sandbox in every_kind(&shell(UNTIDY)) {
        let (reader, writer) = pipe().unwrap();
        let instance = sandbox.spawn(&Launch { stdout: Some(writer.as_fd()), ..Launch::default() }).unwrap();
        drop(writer);
        release(&instance);
        let mut reader = BufReader::new(reader);
        let input = Path::new("/").join(await_untidy(&mut reader));
        drop(instance);
        assert_eq!(reader.read(&mut [0]).unwrap(), 0);
        assert!(!input.parent().unwrap().exists());
    }
}

#[test]
fn killing_the_fuzzer_leaves_nothing() {
    const KIND: &str = "PTFUZZ_TEST_KIND";
    for sandbox in every_kind(&shell(UNTIDY)) {
        let kind = sandbox.kind().to_string();
        if let Ok(wanted) = std::env::var(KIND) {
            // This process is the fuzzer.
            if wanted == kind {
                let stdout = std::io::stdout();
                let instance =
                    sandbox.spawn(&Launch { stdout: Some(stdout.as_fd()), ..Launch::default() }).unwrap();
                release(&instance);
                std::thread::sleep(crate::support::LIMIT);
            }
            continue;
        }
        let mut command = Command::new(std::env::current_exe().unwrap());
        let mut fuzzer =
            command.arg("killing_the_fuzzer").env(KIND, kind).stdout(Stdio::piped()).spawn().unwrap();
        let mut reader = BufReader::new(fuzzer.stdout.take().unwrap());
        let input = Path::new("/").join(await_untidy(&mut reader));
        fuzzer.kill().unwrap();
        fuzzer.wait().unwrap();
        reader.read_to_end(&mut Vec::new()).unwrap();
        let is_gone = |_| {
            std::thread::sleep(Duration::from_millis(5));
            !input.parent().unwrap().exists()
        };
        assert!((0..10_000).any(is_gone));
    }
}
