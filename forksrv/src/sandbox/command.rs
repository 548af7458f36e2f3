//! The arguments and the environment that a target starts with.

use std::collections::BTreeMap;
use std::ffi::{CString, OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::printable::printable_path;
use crate::{Error, Target};

const PLACEHOLDER: &[u8] = b"@@";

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

fn contains(arg: &OsStr, part: &[u8]) -> bool {
    arg.as_bytes().windows(part.len()).any(|window| window == part)
}

/// Whether `@@` stands in any argument.
pub(super) fn has_placeholder(target: &Target) -> bool {
    target.args.iter().any(|arg| contains(arg, PLACEHOLDER))
}

/// The path that an argument may be: all of it, or the value in `--name=value`.
pub(super) fn path_in(arg: &OsStr) -> &Path {
    let bytes = arg.as_bytes();
    let equals = bytes.iter().position(|&byte| byte == b'=').filter(|_| bytes.starts_with(b"-"));
    Path::new(OsStr::from_bytes(&bytes[equals.map_or(0, |at| at + 1)..]))
}

/// `argv`, with `input` in the place of each `@@`.
pub(super) fn arguments(target: &Target, input: &Path) -> Result<Vec<CString>, Error> {
    let fill = |arg: &OsString| {
        let (mut rest, mut filled) = (arg.as_bytes(), OsString::new());
        while let Some(at) = rest.windows(PLACEHOLDER.len()).position(|window| window == PLACEHOLDER) {
            filled.extend([OsStr::from_bytes(&rest[..at]), input.as_os_str()]);
            rest = &rest[at + PLACEHOLDER.len()..];
        }
        filled.push(OsStr::from_bytes(rest));
        c_string(filled)
    };
    std::iter::once(c_string(&target.program)).chain(target.args.iter().map(fill)).collect()
}

/// `envp`, sorted so that its layout does not depend on the shell.
pub(super) fn environment(target: &Target, temporary: &Path) -> Result<Vec<CString>, Error> {
    let mut variables: BTreeMap<OsString, OsString> = std::env::vars_os().collect();
    variables.insert("TMPDIR".into(), temporary.into());
    variables.extend(target.env.iter().cloned());
    if let Some(libraries) = variables.get(OsStr::new("AFL_PRELOAD")).cloned() {
        let earlier = variables.remove(OsStr::new("LD_PRELOAD"));
        variables.insert(
            "LD_PRELOAD".into(),
            Vec::from_iter([libraries].into_iter().chain(earlier)).join(OsStr::new(":")),
        );
    }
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
    variables.into_iter().map(|(name, value)| c_string([name, value].join(OsStr::new("=")))).collect()
}
