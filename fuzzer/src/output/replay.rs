//! The shell command that runs the untouched program on a saved input.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use forksrv::Target;

use crate::text;

/// One word for a shell that stands for exactly these bytes, and cannot steer a terminal.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    let (bytes, shown) = (word.as_ref().as_bytes(), text::path(word.as_ref()));
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"%+,-./:=_".contains(byte);
    if !bytes.is_empty() && bytes.iter().all(is_plain) {
        shown
    } else if shown.as_bytes() == bytes {
        format!("'{}'", shown.replace('\'', r"'\''"))
    } else {
        // Quotes are in octal too, so the word stays inert in a shell that lacks `$'…'`.
        let spell =
            |byte: &u8| if is_plain(byte) { char::from(*byte).into() } else { format!(r"\{byte:03o}") };
        format!("$'{}'", bytes.iter().map(spell).collect::<String>())
    }
}

pub fn command(target: &Target, saved: &Path) -> String {
    match &target.rootfs {
        Some(root) => in_root(target, root, saved),
        None => on_host(target, saved),
    }
    .join(" ")
}

fn on_host(target: &Target, saved: &Path) -> Vec<String> {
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
    words.push(quote(&target.program));
    words.extend(target.args_for(target.input_path.as_deref().unwrap_or(saved)).map(quote));
    if target.input_path.is_none() && !target.has_placeholder() {
        words.push(format!("< {}", quote(saved)));
    }
    words
}

/// From a plain shell, the host's program of that name would run. `showmap` can enter the root.
fn in_root(target: &Target, root: &Path, saved: &Path) -> Vec<String> {
    let mut words = vec![format!("ptfuzz showmap --tracer none -o /dev/null -i {}", quote(saved))];
    words.push(format!("--rootfs {}", quote(root)));
    words.extend(target.input_path.iter().map(|path| format!("-f {}", quote(path))));
    words.extend(target.memory_limit.map(|bytes| format!("-m {}k", bytes >> 10)));
    words.extend(target.crash_exit_code.map(|status| format!("--crash-exit-code {status}")));
    let preload = target.preload().map(|libraries| ("LD_PRELOAD".into(), libraries));
    words.extend(target.env.iter().chain(&preload).map(|variable| format!("--env {}", assignment(variable))));
    words.push("--".into());
    words.extend([&target.program].into_iter().chain(&target.args).map(quote));
    words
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
        let shown = |target: &Target| command(target, Path::new("out/id:0"));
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
    fn a_shell_reads_any_word_back_exactly() {
        let every_byte: Vec<u8> = (1..=255).collect();
        for word in [&every_byte[..], b"", b"a'$(b)\\", b"\xff1\n", "é\u{202e}".as_bytes()] {
            let quoted = quote(OsStr::from_bytes(word));
            assert_eq!(text::path(&quoted), quoted);
            let shell =
                std::process::Command::new("bash").arg("-c").arg(format!("printf %s {quoted}")).output();
            assert_eq!(shell.unwrap().stdout, word);
        }
    }

    #[test]
    fn afls_preload_is_given_to_the_loader() {
        let env = vec![("AFL_PRELOAD".into(), "a.so".into()), ("LD_PRELOAD".into(), "b.so".into())];
        let shown = command(&Target { program: "p".into(), env, ..Target::default() }, Path::new("in"));
        assert!(shown.ends_with(" LD_PRELOAD=a.so:b.so p < in"), "{shown}");
    }

    #[test]
    fn a_program_from_an_image_is_replayed_in_its_root() {
        let target = Target { program: "/bin/p".into(), rootfs: Some("image".into()), ..Target::default() };
        let shown = command(&target, Path::new("in"));
        assert!(shown.starts_with("ptfuzz showmap") && shown.ends_with("-i in --rootfs image -- /bin/p"));
    }
}
