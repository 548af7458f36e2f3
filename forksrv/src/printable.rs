//! Makes what a target wrote safe to show in a terminal.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const TAIL_BYTES: usize = 2000;
const TAIL_LINES: usize = 20;

/// The last lines of `output`, with control characters, direction marks and bad UTF-8 escaped.
pub fn printable_tail(output: &[u8]) -> String {
    let output = output.trim_ascii_end();
    let tail = &output[output.len().saturating_sub(TAIL_BYTES)..];
    let mut lines: Vec<_> = tail.rsplit(|&byte| byte == b'\n').take(TAIL_LINES).map(printable).collect();
    lines.reverse();
    lines.join("\n")
}

/// A path on one line, escaped in the same way.
pub fn printable_path(path: impl AsRef<Path>) -> String {
    printable(path.as_ref().as_os_str().as_bytes())
}

/// Any bytes on one line, escaped in the same way.
pub fn printable(line: &[u8]) -> String {
    let mut text = String::new();
    for chunk in line.utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '\t' | '\\' | '\'' | '"' => text.push(character),
                _ => text.extend(character.escape_debug()),
            }
        }
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn terminal_codes_are_escaped_and_text_is_kept() {
        let output = b"caf\xc3\xa9 'a'\n\x1b[2J\r\xc2\x9b\xe2\x80\xae\xff\n";
        assert_eq!(printable_tail(output), "café 'a'\n\\u{1b}[2J\\r\\u{9b}\\u{202e}\\xff");
    }

    #[test]
    fn only_the_end_is_kept() {
        let output: String = (0..100).map(|line| format!("{line}\n")).collect();
        assert!(printable_tail(output.as_bytes()).starts_with("80\n81\n"));
        assert_eq!(printable_tail(&[b'x'; 100_000]).len(), TAIL_BYTES);
    }
}
