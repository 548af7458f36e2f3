//! The arguments and the environment that a target starts with.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::printable::printable_path;
use crate::{Activation, Error, Target};

const PLACEHOLDER: &[u8] = b"@@";
const SERVICE_VARIABLES: [&str; 4] = ["LISTEN_FDS", "LISTEN_FDNAMES", "LISTEN_PID", "NOTIFY_SOCKET"];
/// These are not inherited. Rust takes so long over a backtrace that a panic looks like a timeout, and Go's panics
/// are known by theirs.
const BACKTRACE_VARIABLES: [&str; 3] = ["RUST_BACKTRACE", "RUST_LIB_BACKTRACE", "GOTRACEBACK"];

/// Makes a sanitizer's report quick, and leaves faults to reach us as signals.
const SANITIZER_DEFAULTS: &str = "allocator_may_return_null=1:symbolize=0:detect_odr_violation=0:\
    handle_segv=0:handle_sigbus=0:handle_abort=0:handle_sigfpe=0:handle_sigill=0:\
    detect_stack_use_after_return=0:check_initialization_order=0:detect_leaks=0:malloc_context_size=0";
const SANITIZERS: [(&str, &str); 4] = [
    ("ASAN_OPTIONS", ""),
    ("UBSAN_OPTIONS", ":halt_on_error=1"),
    ("MSAN_OPTIONS", ":exit_code=86"),
    ("LSAN_OPTIONS", ":exitcode=23"),
];

pub(super) fn c_string(text: impl AsRef<OsStr>) -> Result<CString, Error> {
    CString::new(text.as_ref().as_bytes()).map_err(|_| Error::NulByte(printable_path(text.as_ref())))
}

fn find_placeholder(bytes: &[u8]) -> Option<usize> {
    bytes.windows(PLACEHOLDER.len()).position(|window| window == PLACEHOLDER)
}

impl Target {
    /// Whether `@@` stands in any argument.
    pub fn has_placeholder(&self) -> bool {
        self.args.iter().any(|arg| find_placeholder(arg.as_bytes()).is_some())
    }

    /// The arguments, with `input` in the place of each `@@`.
    pub fn args_for(&self, input: &Path) -> impl Iterator<Item = OsString> {
        self.args.iter().map(move |arg| {
            let (mut rest, mut filled) = (arg.as_bytes(), OsString::new());
            while let Some(at) = find_placeholder(rest) {
                filled.extend([OsStr::from_bytes(&rest[..at]), input.as_os_str()]);
                rest = &rest[at + PLACEHOLDER.len()..];
            }
            filled.push(OsStr::from_bytes(rest));
            filled
        })
    }

    /// The value that a variable is given, or else inherits.
    pub(super) fn variable(&self, name: &str) -> Option<OsString> {
        let given = self.env.iter().rfind(|(given, _)| given == name);
        given.map(|(_, value)| value.clone()).or_else(|| std::env::var_os(name))
    }

    /// What `LD_PRELOAD` becomes, if `AFL_PRELOAD` adds to it.
    pub fn preload(&self) -> Option<OsString> {
        let lists = [self.variable("AFL_PRELOAD")?].into_iter().chain(self.variable("LD_PRELOAD"));
        Some(Vec::from_iter(lists).join(OsStr::new(":")))
    }
}

/// The path that an argument may be: all of it, or the value in `--name=value`.
pub(super) fn path_in(arg: &OsStr) -> &Path {
    let bytes = arg.as_bytes();
    let equals = bytes.iter().position(|&byte| byte == b'=').filter(|_| bytes.starts_with(b"-"));
    Path::new(OsStr::from_bytes(&bytes[equals.map_or(0, |at| at + 1)..]))
}

/// `argv`, with `input` in the place of each `@@`.
pub(super) fn arguments(target: &Target, input: &Path) -> Result<Vec<CString>, Error> {
    [target.program.clone()].into_iter().chain(target.args_for(input)).map(c_string).collect()
}

/// `envp`, sorted so that its layout does not depend on the shell. For socket activation `LISTEN_PID` comes last.
pub(super) fn environment(target: &Target, temporary: &Path) -> Result<Vec<CString>, Error> {
    let mut variables: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    // These would be meant for the fuzzer, if a service manager has started that.
    let of_service = if target.listen.is_some() { &SERVICE_VARIABLES[..] } else { &[] };
    for name in BACKTRACE_VARIABLES.iter().chain(of_service) {
        variables.remove(OsStr::new(name));
    }
    variables.insert("TMPDIR".into(), temporary.into());
    variables.extend(target.env.iter().cloned());
    variables.extend(target.preload().map(|libraries| ("LD_PRELOAD".into(), libraries)));
    if !variables.contains_key(OsStr::new("LD_BIND_LAZY")) {
        variables.entry("LD_BIND_NOW".into()).or_insert_with(|| "1".into());
    }
    // The last setting wins, so the user's override ours. Only an abort is seen as a crash, so that stays.
    // ASan also reads the other tools' variables, so none of those may undo the user's settings.
    let users: Vec<_> = SANITIZERS.iter().map(|(name, _)| variables.remove(OsStr::new(name))).collect();
    let any_set = users.iter().any(Option::is_some);
    for ((name, own), user) in SANITIZERS.iter().zip(users) {
        let mut options = OsString::new();
        if user.is_some() || !any_set {
            options.extend([SANITIZER_DEFAULTS, own, ":"].map(OsStr::new));
        }
        if let Some(user) = user {
            options.extend([&user, OsStr::new(":")]);
        }
        options.push("abort_on_error=1");
        variables.insert(name.into(), options);
    }
    let activated = (target.activation == Some(Activation::Systemd))
        .then(|| [("LISTEN_FDS", "1"), ("LISTEN_PID", "")].map(|(name, value)| (name.into(), value.into())));
    let variables = variables.into_iter().chain(activated.into_iter().flatten());
    variables.map(|(name, value)| c_string([name, value].join(OsStr::new("=")))).collect()
}
