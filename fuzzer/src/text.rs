//! Turns untrusted bytes and plain numbers into text for people.

use std::path::Path;

/// Text that cannot steer a terminal: control characters but newline and tab become escapes.
pub fn printable(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for character in String::from_utf8_lossy(bytes).chars() {
        if character.is_control() && !matches!(character, '\n' | '\t') {
            text.extend(character.escape_default());
        } else {
            text.push(character);
        }
    }
    text
}

/// A path as one printable line.
pub fn path(path: impl AsRef<Path>) -> String {
    printable(path.as_ref().as_os_str().as_encoded_bytes()).replace('\n', "\\n")
}

/// `SIGSEGV` for 11.
pub fn signal(number: i32) -> String {
    match nix::sys::signal::Signal::try_from(number) {
        Ok(signal) => signal.as_str().to_owned(),
        Err(_) => format!("signal {number}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_escapes_become_text() {
        assert_eq!(printable("a\x1b[2J\r\u{9b}é\n".as_bytes()), "a\\u{1b}[2J\\r\\u{9b}é\n");
        assert_eq!(path("a\nb"), "a\\nb");
    }
}
