//! The shell command that runs the untouched program on a saved input.

use std::ffi::{OsStr, OsString};
use std::path::Path;

use forksrv::{MAX_INPUT_LEN, Target};

use super::{client, quote};
use crate::inputs;

/// It stops at the first bad access, since a daemon would otherwise run on.
const VALGRIND: &str =
    "valgrind -q --trace-children=yes --undef-value-errors=no --exit-on-first-error=yes --error-exitcode=99";

/// Runs the untouched program on the input in `saved`.
pub fn command_for_crash(target: &Target, saved: &Path) -> String {
    command(target, saved, None)
}

/// The same under a tool that notices heap errors. Valgrind cannot replace a static program's allocator.
pub fn command_for_heap_error(target: &Target, saved: &Path, is_static: bool) -> String {
    if is_static { by_ptfuzz(target, saved) } else { command(target, saved, Some(VALGRIND)) }
}

fn command(target: &Target, saved: &Path, tool: Option<&str>) -> String {
    let plain = match &target.listen {
        // From a plain shell, the host's program of that name would run.
        _ if target.rootfs.is_some() => None,
        None => Some(on_host(target, saved, tool)),
        Some(listen) => {
            inputs::read(saved, MAX_INPUT_LEN, inputs::Form::Conversation).ok().and_then(|input| {
                let activator = target.activation.map(|style| client::activator(listen, style) + " ");
                client::beside(
                    &(activator.unwrap_or_default() + &on_host(target, saved, tool)),
                    listen,
                    &input,
                )
            })
        }
    };
    plain.unwrap_or_else(|| by_ptfuzz(target, saved))
}

fn on_host(target: &Target, saved: &Path, tool: Option<&str>) -> String {
    let mut words = Vec::new();
    if let Some(path) = &target.input_path {
        // The sandbox only hid the user's own file at that path.
        words.push(format!("cp --backup=numbered {} {} &&", quote(saved), quote(path)));
    }
    words.extend(target.memory_limit.map(|bytes| format!("prlimit --as={bytes}")));
    let mut variables = target.env.clone();
    variables.extend(target.preload().map(|libraries| ("LD_PRELOAD".into(), libraries)));
    words.extend((!variables.is_empty()).then(|| "env".into()));
    words.extend(variables.iter().map(assignment));
    // `env` would take such a program for one more variable, and run its first argument.
    let needs_starter = !variables.is_empty() && target.program.as_encoded_bytes().contains(&b'=');
    words.extend(tool.or(needs_starter.then_some("nice -n0")).map(String::from));
    words.push(quote(&target.program));
    words.extend(target.args_for(target.input_path.as_deref().unwrap_or(saved)).map(quote));
    if target.input_path.is_none() && !target.has_placeholder() && target.listen.is_none() {
        words.push(format!("< {}", quote(saved)));
    }
    words.join(" ")
}

fn by_ptfuzz(target: &Target, saved: &Path) -> String {
    let mut words = vec![format!("ptfuzz replay {}", quote(saved))];
    // The rest of a daemon's options are in its output folder.
    if target.listen.is_some() {
        return words.remove(0);
    }
    words.extend(target.rootfs.iter().map(|root| format!("--rootfs {}", quote(root))));
    words.extend(target.input_path.iter().map(|path| format!("-f {}", quote(path))));
    words.extend(target.memory_limit.map(|bytes| format!("-m {}k", bytes >> 10)));
    words.extend(target.crash_exit_code.map(|status| format!("--crash-exit-code {status}")));
    let preload = target.preload().map(|libraries| ("LD_PRELOAD".into(), libraries));
    words.extend(target.env.iter().chain(&preload).map(|variable| format!("--env {}", assignment(variable))));
    words.push("--".into());
    words.extend([&target.program].into_iter().chain(&target.args).map(quote));
    words.join(" ")
}

fn assignment((name, value): &(OsString, OsString)) -> String {
    quote([&**name, value].join(OsStr::new("=")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_input_goes_where_the_campaign_put_it() {
        let mut target = Target { program: "./a b".into(), args: vec!["$(x)'".into()], ..Target::default() };
        let shown = |target: &Target| command_for_crash(target, Path::new("out/id:0"));
        assert_eq!(shown(&target), r"'./a b' '$(x)'\''' < out/id:0");
        target.args = vec!["--in=@@".into()];
        assert_eq!(shown(&target), "'./a b' --in=out/id:0");
        (target.input_path, target.memory_limit) = (Some("f".into()), Some(9));
        target.env.push(("A".into(), "*".into()));
        assert_eq!(
            shown(&target),
            "cp --backup=numbered out/id:0 f && prlimit --as=9 env 'A=*' './a b' --in=f"
        );
    }

    #[test]
    fn a_program_with_an_equals_sign_in_its_path_is_what_runs() {
        let folder = tempfile::Builder::new().prefix("arch=x86").tempdir().unwrap();
        let program = folder.path().join("printenv");
        std::os::unix::fs::symlink("/usr/bin/printenv", &program).unwrap();
        let (args, env) = (vec!["A".into()], vec![("A".into(), "set".into())]);
        let target = Target { program: program.into(), args, env, ..Target::default() };
        let command = command_for_crash(&target, Path::new("/dev/null"));
        let shell = std::process::Command::new("bash").args(["-c", &command]).output().unwrap();
        assert_eq!(shell.stdout, b"set\n", "{command}");
    }

    #[test]
    fn afls_preload_is_given_to_the_loader() {
        let env = vec![("AFL_PRELOAD".into(), "a.so".into()), ("LD_PRELOAD".into(), "b.so".into())];
        let shown =
            command_for_crash(&Target { program: "p".into(), env, ..Target::default() }, Path::new("in"));
        assert!(shown.ends_with(" LD_PRELOAD=a.so:b.so p < in"), "{shown}");
    }

    #[test]
    fn a_program_from_an_image_is_replayed_in_its_root() {
        let target = Target { program: "/bin/p".into(), rootfs: Some("image".into()), ..Target::default() };
        let shown = command_for_crash(&target, Path::new("in"));
        assert!(shown == "ptfuzz replay in --rootfs image -- /bin/p");
    }
}
