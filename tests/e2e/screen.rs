//! The screen on a real pseudo-terminal, and the terminal's state after each way to end.

use std::fs::{self, File};
use std::io::Read;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, ExitStatus};
use std::ptr::{null, null_mut};

use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::libc;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::support::command::{Campaign, ptfuzz};
use crate::support::folder;
use crate::support::processes::wait_until;
use crate::support::sample::sample;

const ENTER: &str = "\x1b[?1049h";
const LEAVE: &str = "\x1b[?25h\x1b[?1049l";
/// The end of a frame.
const DRAWN: &str = "stops";

/// A campaign with a terminal as its stdout and stderr.
struct OnTerminal {
    child: Child,
    master: File,
    bytes: Vec<u8>,
    /// How much of the output has been waited for.
    passed: usize,
}

impl OnTerminal {
    fn start(campaign: &Campaign, program: &Path, variables: &[(&str, &str)]) -> Self {
        Self::with_limit("5000", campaign, program, variables)
    }

    fn with_limit(millis: &str, campaign: &Campaign, program: &Path, variables: &[(&str, &str)]) -> Self {
        let (mut master, mut slave) = (0, 0);
        // SAFETY: the call writes two descriptors that nothing else owns, and takes null for the rest.
        let (master, slave) = unsafe {
            assert_eq!(libc::openpty(&mut master, &mut slave, null_mut(), null(), null()), 0);
            (File::from_raw_fd(master), File::from_raw_fd(slave))
        };
        fcntl(&master, FcntlArg::F_SETFL(OFlag::O_NONBLOCK)).unwrap();
        for end in [&master, &slave] {
            fcntl(end, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC)).unwrap();
        }
        let mut command = campaign.command(&["-t", millis, "--no-observer"], program, &["@@"]);
        command
            .env("TERM", "xterm")
            .env_remove("NO_COLOR")
            .env_remove("AFL_NO_UI")
            .envs(variables.iter().copied());
        let child = command.stdout(slave.try_clone().unwrap()).stderr(slave).spawn().unwrap();
        Self { child, master, bytes: Vec::new(), passed: 0 }
    }

    fn output(&mut self) -> String {
        // It ends in an error once there is nothing more for now.
        let _ = self.master.read_to_end(&mut self.bytes);
        String::from_utf8_lossy(&self.bytes).into()
    }

    #[track_caller]
    fn expect(&mut self, text: &str) {
        let from = self.passed;
        wait_until(&format!("the terminal gets {text:?}"), || self.output()[from..].contains(text));
        self.passed += self.output()[from..].find(text).unwrap() + text.len();
    }

    fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.child.id() as i32), signal).unwrap();
    }

    fn echoes(&self) -> bool {
        let mut modes = MaybeUninit::<libc::termios>::zeroed();
        // SAFETY: the call writes one `termios`, for which zeroes are valid too.
        let modes = unsafe {
            assert_eq!(libc::tcgetattr(self.master.as_raw_fd(), modes.as_mut_ptr()), 0);
            modes.assume_init()
        };
        modes.c_lflag & libc::ECHO != 0
    }

    fn resize(&self, ws_col: u16, ws_row: u16) {
        let size = libc::winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 };
        // SAFETY: this request reads one `winsize`.
        assert_eq!(unsafe { libc::ioctl(self.master.as_raw_fd(), libc::TIOCSWINSZ, &raw const size) }, 0);
    }

    /// The exit status, and what was printed once the screen had closed.
    fn end(&mut self) -> (ExitStatus, String) {
        wait_until("the campaign ends", || (self.output(), self.child.try_wait().unwrap()).1.is_some());
        let output = self.output();
        assert_eq!(output.matches(ENTER).count(), output.matches(LEAVE).count());
        assert!(self.echoes());
        (self.child.wait().unwrap(), output.rsplit(LEAVE).next().unwrap().into())
    }
}

impl Drop for OnTerminal {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn every_signal_that_ends_a_campaign_gives_the_terminal_back() {
    // Under `nohup`, the campaign would rightly go on.
    // SAFETY: no handler is involved.
    unsafe { libc::signal(libc::SIGHUP, libc::SIG_DFL) };
    for signal in [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT] {
        let campaign = Campaign::new(&["aaa"]);
        let mut terminal = OnTerminal::start(&campaign, &sample("flow"), &[]);
        terminal.expect(DRAWN);
        assert!(!terminal.echoes());
        terminal.signal(signal);
        match terminal.end() {
            (status, _) if signal == Signal::SIGQUIT => assert_eq!(status.signal(), Some(signal as i32)),
            (status, after) => assert!(status.success() && after.contains("next, to carry on: "), "{after}"),
        }
    }
}

#[test]
fn an_error_is_printed_after_the_screen() {
    let campaign = Campaign::new(&["aaa"]);
    let mut terminal = OnTerminal::start(&campaign, &sample("flow"), &[]);
    terminal.expect(DRAWN);
    wait_until("the seed has been run", || campaign.out().join("default/fuzzer_stats").exists());
    fs::rename(campaign.out(), campaign.out().with_extension("moved")).unwrap();
    let (status, after) = terminal.end();
    assert!(
        status.code() == Some(1) && after.contains("error: ") && after.contains("cannot write"),
        "{after}"
    );
}

#[test]
fn a_warning_waits_until_the_screen_has_closed() {
    // The screen opens while the first seed hangs, and the warning comes after the native run.
    let campaign = Campaign::new(&["pause", "aaa"]);
    let mut terminal = OnTerminal::with_limit("600", &campaign, &sample("endings"), &[]);
    terminal.expect(DRAWN);
    let stats = campaign.out().join("default/fuzzer_stats");
    wait_until("the seeds have been run", || (terminal.output(), stats.exists()).1);
    terminal.signal(Signal::SIGINT);
    let after = terminal.end().1;
    let before = terminal.output().split(ENTER).next().unwrap().to_owned();
    assert!([&before, &after].iter().any(|text| text.contains("WARN skipping a seed: 0 hangs")), "{after}");
}

#[test]
fn the_screen_outlives_new_sizes_and_ctrl_z() {
    let campaign = Campaign::new(&["aaa"]);
    let mut terminal = OnTerminal::start(&campaign, &sample("flow"), &[]);
    terminal.expect(DRAWN);
    assert!(terminal.output().contains("\x1b[38;5;"));
    terminal.resize(3, 2);
    terminal.expect("\x1b[2J");
    terminal.resize(120, 40);
    terminal.expect("second");

    terminal.signal(Signal::SIGTSTP);
    let stat = format!("/proc/{}/stat", terminal.child.id());
    wait_until("it has stopped", || {
        (terminal.output(), fs::read_to_string(&stat).unwrap()).1.contains(") T ")
    });
    terminal.expect(LEAVE);
    assert!(terminal.echoes());
    terminal.signal(Signal::SIGCONT);
    terminal.expect(ENTER);
    terminal.expect(DRAWN);
    terminal.signal(Signal::SIGINT);
    assert!(terminal.end().0.success());
}

#[test]
fn a_hostile_name_stays_text() {
    let (campaign, home) = (Campaign::new(&["aaa", "AFL"]), folder());
    let program = home.path().join("<script>$(id)`id`\"\x1b]0;x\x07");
    fs::copy(sample("magic"), &program).unwrap();
    let mut terminal = OnTerminal::start(&campaign, &program, &[("NO_COLOR", "1")]);
    terminal.expect("SIGABRT");
    terminal.expect(DRAWN);
    terminal.signal(Signal::SIGTERM);
    let after = terminal.end().1;
    assert!(after.contains("SIGABRT at <script>$(id)") && after.contains("next: ptfuzz triage"), "{after}");

    let status = ptfuzz().arg("status").arg(campaign.out()).output().unwrap().stdout;
    let shown = terminal.output() + &String::from_utf8(status).unwrap();
    assert!(
        !shown.contains("\x1b]") && !shown.contains('\x07') && !shown.contains("\x1b[38;5;"),
        "{shown:?}"
    );
    let stats = campaign.stats();
    assert!(!stats["afl_banner"].contains('<'));
    assert!(stats.values().all(|value| !value.contains(['$', '`', '"', '\x1b'])), "{stats:?}");
}

#[test]
fn afl_no_ui_gives_log_lines() {
    let campaign = Campaign::new(&["aaa"]);
    let mut terminal = OnTerminal::start(&campaign, &sample("flow"), &[("AFL_NO_UI", "1")]);
    terminal.expect("/s)  corpus ");
    terminal.signal(Signal::SIGINT);
    assert!(terminal.end().0.success() && !terminal.output().contains('\x1b'));
}
