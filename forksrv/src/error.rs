//! Why a target cannot be run.

use std::io;

use crate::pt::{CaptureError, Unavailable};
use crate::{Listen, MAX_INPUT_LEN, Place, Unfit};

/// Each message names the cause and the way out.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{path} {problem}")]
    Program { path: String, problem: Unfit },
    #[error("{path} did not start: {cause}; check that it runs from a shell")]
    Exec { path: String, cause: io::Error },
    #[error("cannot {action}: {cause}")]
    Setup { action: String, cause: io::Error },
    #[error(
        "no sandbox works here, so the target could change your files\n  namespaces: {namespaces}\n  \
         Landlock: {landlock}\nallow either of them, or pass --no-sandbox on a machine that you can afford to lose"
    )]
    NoSandbox { namespaces: Box<Error>, landlock: Box<Error> },
    #[error(
        "cannot trace the target: {0}; run ptfuzz outside strace -f and debuggers, with \
         kernel.yama.ptrace_scope at 0 or 1, and in a container allow ptrace"
    )]
    Ptrace(io::Error),
    #[error(
        "/proc is missing, or shows another process id namespace; mount it for this one, as unshare --mount-proc does"
    )]
    ForeignProc,
    #[error("{0} holds a zero byte, which a program cannot be given; remove it")]
    NulByte(String),
    #[error("the input file's extension holds a slash; pass only the part after the dot")]
    BadExtension,
    #[error("{0} is no folder; give --rootfs the folder that the image is unpacked in")]
    BadRootfs(String),
    #[error(
        "--rootfs needs user namespaces ({0}); allow them, or fuzz the image's loader with --library-path"
    )]
    RootfsNeedsNamespaces(String),
    #[error(
        "--listen needs user namespaces, for a network of the daemon's own ({0}); allow them, or pass \
         --no-sandbox on a machine that you can afford to lose"
    )]
    ListenNeedsNamespaces(String),
    #[error(
        "{0} cannot be the input file; pass -f the name of a file, not of a folder, outside /dev, /proc and /sys"
    )]
    BadInputPath(String),
    #[error(
        "without user namespaces the input cannot be put at {0}, as that would overwrite the real file; \
         give the target its input as an argument with @@, or allow user namespaces"
    )]
    InputPathNeedsNamespaces(String),
    #[error(
        "{path} {ending} without reading its input; put @@ among its arguments where it expects a file name, \
         or leave @@ out if it reads stdin{stderr}"
    )]
    InputNotRead { path: String, ending: String, stderr: String },
    #[error(
        "{path} {ending} without opening {input}; check its arguments, give -f the path that it opens, \
         or leave -f out if it reads stdin{stderr}"
    )]
    InputPathNotOpened { path: String, ending: String, input: String, stderr: String },
    #[error("{path} {ending} without opening {listen}; {}{}", advice_on(sockets), titled(output))]
    NotListening { path: String, ending: String, listen: Listen, sockets: Vec<Listen>, output: String },
    #[error(
        "{path} lacks a library; install it, or name its folder with --env LD_LIBRARY_PATH=FOLDER{stderr}"
    )]
    MissingLibrary { path: String, stderr: String },
    #[error("{path} {ending} as it started, apparently short of memory; raise -m, or leave it out{stderr}")]
    TooLittleMemory { path: String, ending: String, stderr: String },
    #[error(
        "{option} {place} is in no code that the target has loaded before its snapshot point; in a stripped \
         binary give MODULE+0xOFFSET, as `ptfuzz showmap --edges` prints it"
    )]
    NoSuchPlace { option: &'static str, place: Place },
    #[error(
        "the target {ending} before it reached --snapshot-at {place}; choose a place that it passes \
         with an empty input"
    )]
    PlaceNotReached { place: Place, ending: String },
    #[error(
        "{path} read no input, but opened {}; to fuzz it as a daemon, pass --listen {}",
        listed(sockets),
        listed(sockets.iter().take(1))
    )]
    ForgotListen { path: String, sockets: Vec<Listen> },
    #[error("{path} cannot be fuzzed: {why}")]
    Agent { path: String, why: String },
    #[error("the input has {0} bytes and the limit is {MAX_INPUT_LEN}; cut it shorter")]
    InputTooLong(usize),
    #[error(
        "this processor or virtual machine lacks XSAVE; give the virtual machine the host's processor model"
    )]
    NoXsave,
    #[error(
        "{0}; use `--tracer soft`, and please report this with the folder that `ptfuzz doctor --save FOLDER` writes"
    )]
    SelfCheck(String),
    #[error("the heap cannot be checked: {0}")]
    Unguardable(#[from] crate::Unguardable),
    #[error(transparent)]
    Tables(#[from] collafl_tables::Error),
    #[error(transparent)]
    NoPt(#[from] Unavailable),
    #[error(transparent)]
    Capture(#[from] CaptureError),
}

fn advice_on(sockets: &[Listen]) -> String {
    if sockets.is_empty() {
        return "check its arguments and configuration, or pass --activation if it is handed its socket"
            .into();
    }
    format!("give --listen a socket that it has opened: {}", listed(sockets))
}

fn listed<'a>(sockets: impl IntoIterator<Item = &'a Listen>) -> String {
    Vec::from_iter(sockets.into_iter().map(Listen::to_string)).join(", ")
}

fn titled(output: &str) -> String {
    if output.is_empty() { String::new() } else { format!("\nits last output:\n{output}") }
}

impl Error {
    /// For `map_err`: `action` completes "cannot ...".
    pub(crate) fn setup<E: Into<io::Error>>(action: &'static str) -> impl FnOnce(E) -> Self {
        move |cause| Self::Setup { action: action.into(), cause: cause.into() }
    }
}
