//! The shell command that runs the untouched program on a saved input.

use std::ffi::OsStr;
use std::path::Path;

use forksrv::Target;

use crate::text;

/// One word for a shell, whatever it holds.
pub fn quote(word: impl AsRef<OsStr>) -> String {
    let word = text::path(word.as_ref());
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"%+,-./:=_".contains(&byte);
    if !word.is_empty() && word.bytes().all(is_plain) {
        word
    } else {
        format!("'{}'", word.replace('\'', r"'\''"))
    }
}

pub fn command(target: &Target, saved: &Path) -> String {
    let mut words = Vec::new();
    if let Some(path) = &target.input_path {
        words.push(format!("cp {} {} &&", quote(saved), quote(path)));
    }
    words.extend(target.memory_limit.map(|bytes| format!("prlimit --as={bytes}")));
    words.extend((!target.env.is_empty()).then(|| "env".into()));
    words.extend(target.env.iter().map(|(name, value)| quote([&**name, value].join(OsStr::new("=")))));
    words.push(quote(&target.program));
    let input = target.input_path.as_deref().unwrap_or(saved).to_string_lossy();
    let args: Vec<_> = target.args.iter().map(|arg| arg.to_string_lossy()).collect();
    words.extend(args.iter().map(|arg| quote(arg.replace("@@", &input))));
    if target.input_path.is_none() && !args.iter().any(|arg| arg.contains("@@")) {
        words.push(format!("< {}", quote(saved)));
    }
    words.join(" ")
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
        assert_eq!(shown(&target), "cp out/id:0 f && prlimit --as=9 env 'A=*' './a b' --in=f");
    }
}
