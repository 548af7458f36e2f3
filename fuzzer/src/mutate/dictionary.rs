//! Reads the dictionaries that `-x` names, in the syntax of AFL and libFuzzer.

use std::ffi::OsStr;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use tracing::warn;

use super::tokens::MAX_TOKEN_LEN;
use crate::{inputs, quoted, text};

const MAX_FILE_LEN: usize = 16 << 20;
/// Faults after which further ones in a dictionary are only counted.
const NAMED_FAULTS: usize = 10;

type Token = Vec<u8>;

/// The tokens of `PATH` or `PATH@LEVEL`. What is faulty is skipped with a warning, unless nothing else is there.
pub fn read_dictionary(argument: &Path) -> Result<Vec<Token>> {
    let (path, level) = split_level(argument.as_os_str().as_bytes())
        .filter(|_| !argument.exists())
        .map_or((argument, 0), |(path, level)| (Path::new(OsStr::from_bytes(path)), level));
    let name = text::path(path);
    let (mut tokens, mut faults, mut fault_count) = (Vec::new(), Vec::new(), 0);
    let mut note =
        |token: Result<Token, &'static str>, place: &dyn Fn() -> String| match token.and_then(check_length) {
            Ok(token) => tokens.push(token),
            Err(fault) => {
                fault_count += 1;
                faults.extend((fault_count <= NAMED_FAULTS).then(|| format!("{}: {fault}", place())));
            }
        };
    if path.is_dir() {
        for file in inputs::list(path, Path::new(""))? {
            note(Ok(read(&file, MAX_TOKEN_LEN)?), &|| text::path(&file).to_string());
        }
    } else {
        let content = read(path, MAX_FILE_LEN)?;
        ensure!(
            content.len() <= MAX_FILE_LEN,
            "the dictionary {name} is over 16 MiB; split it or shorten it"
        );
        for (line, number) in quoted::lines(&content) {
            if let Some(token) = parse_line(line, level).transpose() {
                note(token, &|| format!("{name}:{number}"));
            }
        }
    }
    ensure!(
        !tokens.is_empty() || faults.is_empty(),
        "{name} is no dictionary; -x takes UTF-8 lines such as name=\"value\", or a folder with a file for each \
         token\n  {}",
        faults[0],
    );
    faults.iter().for_each(|fault| warn!("skipping {fault}"));
    if fault_count > faults.len() {
        warn!("skipping {fault_count} tokens of {name} in all");
    }
    if tokens.is_empty() {
        warn!("the dictionary {name} has no tokens up to level {level}");
    }
    Ok(tokens)
}

/// Up to one byte more than `limit`.
fn read(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(limit as u64 + 1).read_to_end(&mut bytes));
    read.with_context(|| format!("cannot read the dictionary {}", text::path(path)))?;
    Ok(bytes)
}

fn split_level(name: &[u8]) -> Option<(&[u8], u32)> {
    let at = memchr::memrchr(b'@', name)?;
    Some((&name[..at], str::from_utf8(&name[at + 1..]).ok()?.parse().ok()?))
}

fn check_length(token: Token) -> Result<Token, &'static str> {
    (1..=MAX_TOKEN_LEN).contains(&token.len()).then_some(token).ok_or("a token must have 1 to 128 bytes")
}

/// `None` for a token above `level`.
fn parse_line(line: &[u8], level: u32) -> Result<Option<Token>, &'static str> {
    let opening = memchr::memchr(b'"', line).ok_or("expected a token between double quotes")?;
    let value =
        line[opening + 1..].strip_suffix(b"\"").ok_or("expected a double quote at the end of the line")?;
    let name = line[..opening].trim_ascii_end();
    let name = name.strip_suffix(b"=").unwrap_or(name).trim_ascii_end();
    if split_level(name).is_some_and(|(_, needed)| needed > level) {
        return Ok(None);
    }
    quoted::unescape(value).map(Some)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::dice::Dice;

    fn tokens_in(content: &[u8], level: &str) -> Result<Vec<Token>> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("a.dict"), content).unwrap();
        read_dictionary(&folder.path().join(format!("a.dict{level}")))
    }

    #[test]
    fn any_token_comes_back_however_its_file_was_saved() {
        let mut dice = Dice::new(1);
        for _ in 0..200 {
            let tokens: Vec<Token> =
                (0..5).map(|_| (0..dice.between(1, 9)).map(|_| dice.byte()).collect()).collect();
            let ending = dice.pick(&["\n", "\r\n", "\r", " \t\n\n"]);
            let mut content = format!("{}# a \"comment\"", dice.pick(&["", "\u{feff}"]));
            for token in &tokens {
                let name = dice.pick(&["", "  ", "kw=", "a_1 = ", "a[2]=", "a@0=", "é="]);
                let value = token.escape_ascii().to_string().replace("\\'", "'");
                content += &format!("{ending}{name}\"{value}\"");
            }
            assert_eq!(tokens_in(content.as_bytes(), "").unwrap(), tokens, "{content}");
        }
    }

    #[test]
    fn levels_choose_lines_and_bad_lines_cost_only_themselves() {
        let content = "\"é @3\"\nbad\na@1=\"b\"\n\"\\q\"\nc@2 = \"d\"\n\"\"\n\"\n".as_bytes();
        assert_eq!(tokens_in(content, "").unwrap(), ["é @3".as_bytes()]);
        assert_eq!(tokens_in(content, "@1").unwrap(), ["é @3".as_bytes(), b"b"]);
        let message = tokens_in(b"# words\r\nalpha\r\nbeta\r\n", "").unwrap_err().to_string();
        assert!(message.contains("a.dict:2: expected a token between double quotes"), "{message}");
    }

    #[test]
    fn each_file_of_a_folder_is_one_raw_token() {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in [("a", &b"\"x\"\n"[..]), ("b", &[0; 129]), ("c", &[0; 128])] {
            fs::write(folder.path().join(name), content).unwrap();
        }
        assert_eq!(read_dictionary(folder.path()).unwrap(), [&b"\"x\"\n"[..], &[0; 128]]);
    }
}
