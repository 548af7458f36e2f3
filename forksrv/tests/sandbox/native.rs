//! What counts as a crash, and what a native run is told.

use std::assert_matches;
use std::io::ErrorKind;
use std::time::Duration;

use forksrv::{Conditions, Error, Listen, Native, Outcome, SandboxKind, Target};
use libc::{SIGABRT, SIGILL, SIGSEGV, SIGTERM};

use crate::support::{LIMIT, compile, confining, every_kind, output, run, sandbox, shell, target, temporary};

const FAULTS: &str = r#"
sigjmp_buf back;
char *page;
void *fault(void *unused) { *(volatile char *)page = 1; }
void quit(int signal) { _exit(0); }
void give_up(int signal) { abort(); }
void mend(int signal) { mprotect(page, 1, PROT_WRITE); }
void jump(int signal) { siglongjmp(back, 1); }
void descend(int depth) { volatile char fill[64] = {1}; if (depth) descend(depth - 1); exit(3); }
void handle(void (*handler)(int), int flags) {
    sigaltstack(&(stack_t){malloc(1 << 16), 0, 1 << 16}, 0);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, 0);
}
int main(int argc, char **argv) {
    pthread_t thread;
    page = mmap(0, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    char choice = 0;
    read(0, &choice, 1);
    switch (choice) {
    case 'f': fault(0);
    case 'a': abort();
    case 't': pthread_create(&thread, 0, fault, 0); pause();
    case 'c': if (!fork()) fault(0); return 0;
    case 'x': if (!vfork()) execv(argv[0], argv); pause();
    case 'q': handle(quit, 0); fault(0);
    case 'g': handle(give_up, 0); fault(0);
    case 'o': handle(quit, SA_ONSTACK); descend(-1);
    case 'm': handle(mend, 0); fault(0); descend(500);
    case 'j': handle(jump, 0); if (!sigsetjmp(back, 1)) fault(0); exit(3);
    case 'd': handle(jump, 0); if (!sigsetjmp(back, 1)) fault(0); descend(500);
    case 's': handle(jump, SA_ONSTACK); if (!sigsetjmp(back, 1)) fault(0); exit(3);
    case 'i': handle(mend, 0); fault(0); __builtin_trap();
    case 'k': kill(0, SIGTERM);
    case 'r': raise(SIGRTMIN);
    case 'v': if (getauxval(AT_SYSINFO_EHDR)) abort();
    }
}"#;

#[test]
fn only_a_fault_that_ends_a_process_is_a_crash() {
    let build = temporary();
    let program = compile(build.path(), "faults", FAULTS, &["-s"]);
    for sandbox in every_kind(&target(&program, &[])) {
        let place = run(&sandbox, b"f").fault.unwrap();
        assert!(place.0.starts_with("faults+0x"), "{place}");
        for input in ["f", "t", "c", "xf", "q", "g"] {
            let run = run(&sandbox, input.as_bytes());
            assert_eq!(
                (run.outcome, run.fault.as_ref()),
                (Outcome::Crashed(SIGSEGV), Some(&place)),
                "{input}"
            );
        }
        for (input, outcome) in [
            ("a", Outcome::Crashed(SIGABRT)),
            ("o", Outcome::Crashed(SIGSEGV)),
            ("i", Outcome::Crashed(SIGILL)),
            ("m", Outcome::Exited(3)),
            ("j", Outcome::Exited(3)),
            ("d", Outcome::Exited(3)),
            ("s", Outcome::Exited(3)),
            ("k", Outcome::Killed(SIGTERM)),
            ("r", Outcome::Killed(libc::SIGRTMIN())),
        ] {
            assert_eq!(run(&sandbox, input.as_bytes()).outcome, outcome, "{input}");
        }
        let native = Native::from(sandbox);
        assert_eq!(native.run(b"f", LIMIT, false).unwrap().fault, Some(place));
        for (input, crashed) in
            [(b"f", Some(Conditions::Steady)), (b"v", Some(Conditions::Ordinary)), (b"m", None)]
        {
            assert_eq!(native.confirm(input, LIMIT).unwrap().crashed, crashed);
        }
    }
}

#[test]
fn a_run_that_never_ends_times_out() {
    for script in ["exec >&- 2>&-; while :; do :; done", "kill -STOP $$", "yes >&2 & yes"] {
        for sandbox in every_kind(&shell(script)) {
            let run = Native::from(sandbox).run(b"", Duration::from_millis(50), true).unwrap();
            assert_eq!(run.outcome, Outcome::TimedOut, "{script}");
        }
    }
}

#[test]
fn output_is_bounded() {
    let flood = "echo first; head -c 65M /dev/zero; head -c 65M /dev/zero >&2; echo last >&2";
    let run = Native::new(&shell(flood)).unwrap().run(b"", LIMIT, false).unwrap();
    assert_eq!((run.stdout.len(), run.stderr.len()), (64 << 20, 64 << 20));
    assert!(run.stdout.starts_with(b"first") && run.stderr.ends_with(b"last\n"));
}

#[test]
fn steady_runs_are_alike_and_sleep_for_free() {
    let build = temporary();
    let source = r#"int main(void) {
        long bits, start = time(0);
        struct timespec first, second;
        CHECK(getrandom(&bits, 8, 0) == 8 && getrandom(0, 8, 0) < 0 && errno == EFAULT);
        clock_gettime(CLOCK_MONOTONIC, &first);
        clock_gettime(CLOCK_MONOTONIC, &second);
        CHECK(second.tv_nsec > first.tv_nsec);
        sleep(5000);
        second.tv_sec += 6000;
        clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &second, 0);
        CHECK(time(0) == start + 6000);
        printf("%ld %lx %lx %ld %p %p", start, bits, *(long *)getauxval(AT_RANDOM), clock(), &bits, malloc(1));
    }"#;
    for sandbox in every_kind(&target(compile(build.path(), "steady", source, &[]), &[])) {
        assert_eq!(output(&sandbox, b""), output(&sandbox, b""));
    }
}

#[test]
fn root_can_drop_privileges_and_others_cannot() {
    let build = temporary();
    let source = r#"int main(void) {
        printf("%d ", getuid());
        if (setgroups(1, &(gid_t){77}) || setgid(77) || setuid(77)) return 0;
        CHECK(setuid(0) < 0 && errno == EPERM);
        fflush(0);
        execlp("id", "id", "-u", NULL);
    }"#;
    let user = rustix::process::geteuid().as_raw();
    for sandbox in confining(&target(compile(build.path(), "drop", source, &[]), &[])) {
        assert_eq!(output(&sandbox, b""), if user == 0 { "0 77\n".into() } else { format!("{user} ") });
    }
}

#[test]
fn the_memory_limit_applies() {
    let limited = Target { memory_limit: Some(64 << 20), ..shell("ulimit -v") };
    assert_eq!(Native::new(&limited).unwrap().run(b"", LIMIT, true).unwrap().stdout, b"65536\n");
}

#[test]
fn a_daemon_with_a_full_backlog_does_not_stall_the_client() {
    let build = temporary();
    let source = r#"int main(void) {
        struct sockaddr_un address = {AF_UNIX, "\0full"};
        int server = socket(AF_UNIX, SOCK_STREAM, 0);
        CHECK(bind(server, &address, 7) == 0 && listen(server, 0) == 0);
        CHECK(connect(socket(AF_UNIX, SOCK_STREAM, 0), &address, 7) == 0);
        alarm(60);
        pause();
    }"#;
    let listen = Some(Listen::Unix("@full".into()));
    let daemon = Target { listen, ..target(compile(build.path(), "full", source, &[]), &[]) };
    let Some(sandbox) = sandbox(&daemon, SandboxKind::Namespaces) else { return };
    let error = Native::from(sandbox).run(b"", LIMIT, false).unwrap_err();
    assert_matches!(&error, Error::Setup { cause, .. } if cause.kind() == ErrorKind::WouldBlock);
}

#[test]
fn memory_that_is_taken_after_an_idle_spell_is_noticed() {
    let build = temporary();
    let source = r#"int main(void) {
        usleep(300000);
        if (!fork()) mmap(0, 32 << 20, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
        pause();
    }"#;
    let program = compile(build.path(), "late", source, &[]);
    for sandbox in every_kind(&Target { resident_limit: Some(16 << 20), ..target(program, &[]) }) {
        let run = Native::from(sandbox).run(b"", LIMIT, false).unwrap();
        assert_eq!(run.outcome, Outcome::Killed(libc::SIGKILL));
    }
}
