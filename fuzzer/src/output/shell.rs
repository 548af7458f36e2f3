//! Quoting for the commands that are shown to the user.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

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

/// A command line of such words.
pub fn quote_all(words: impl IntoIterator<Item = impl AsRef<OsStr>>) -> String {
    Vec::from_iter(words.into_iter().map(quote)).join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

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
}
