//! Reading a process's executable mappings from `/proc`.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

/// An executable mapping.
#[derive(Debug, PartialEq, Eq)]
pub struct Mapping {
    pub range: Range<u64>,
    /// Whether its bytes can change with no system call.
    pub changeable: bool,
    /// Its file, and where the lowest page of that is mapped.
    pub file: Option<(PathBuf, u64)>,
}

/// None if the process has gone.
pub fn executable_mappings(pid: Pid) -> Vec<Mapping> {
    parse(&std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default())
}

/// Whether the user's `name` means this file: its name, or that up to a dot, as `libxml2` for `libxml2.so.2`.
pub fn is_named(path: &Path, name: &str) -> bool {
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.rsplit('/').next().unwrap_or(name);
    file.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn parse(text: &[u8]) -> Vec<Mapping> {
    let mut mappings = Vec::new();
    // The file that is being listed, its lowest address, and its latest offset.
    let mut module: (&[u8], u64, u64) = (&[], 0, 0);
    for (range, permissions, offset, name) in text.split(|&byte| byte == b'\n').filter_map(fields) {
        let is_file = name.starts_with(b"/");
        if is_file {
            let continues = name == module.0 && offset >= module.2;
            module = (name, if continues { module.1 } else { range.start }, offset);
        }
        if let [_, write, b'x', sharing] = *permissions {
            let changeable = write == b'w' || sharing == b's' || !is_file;
            let file = is_file.then(|| (unescaped(name), module.1));
            mappings.push(Mapping { range, changeable, file });
        }
    }
    mappings
}

/// The kernel writes a newline in a path as `\012`, and escapes nothing else.
fn unescaped(mut name: &[u8]) -> PathBuf {
    let mut path = Vec::new();
    while let [first, rest @ ..] = name {
        let (byte, rest) = name.strip_prefix(br"\012").map_or((*first, rest), |rest| (b'\n', rest));
        path.push(byte);
        name = rest;
    }
    OsStr::from_bytes(&path).into()
}

/// Range, permissions, offset and name.
type Fields<'a> = (Range<u64>, &'a [u8], u64, &'a [u8]);

/// Splits `start-end permissions offset device inode name`.
fn fields(line: &[u8]) -> Option<Fields<'_>> {
    let hex = |digits: &[u8]| u64::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let mut fields = line.splitn(6, |&byte| byte == b' ');
    let mut bounds = fields.next()?.split(|&byte| byte == b'-');
    let range = hex(bounds.next()?)?..hex(bounds.next()?)?;
    Some((range, fields.next()?, hex(fields.next()?)?, fields.nth(2).unwrap_or_default().trim_ascii_start()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn code_belongs_to_the_lowest_page_of_its_own_load() {
        let text = b"1000-2000 r--p 00000000 fe:00 7   /lib/a b.so\n\
                     2000-3000 r-xp 00000000 fe:00 7   /lib/a b.so\n\
                     3000-4000 rw-p 00002000 fe:00 7   /lib/a b.so\n\
                     4000-5000 rwxp 00000000 00:00 0 \n\
                     5000-6000 r--p 00000000 fe:00 7   /lib/a b.so\n\
                     6000-7000 r-xp 00001000 fe:00 7   /lib/a b.so\n";
        let file = |base| Some((PathBuf::from("/lib/a b.so"), base));
        let expected = [
            Mapping { range: 0x2000..0x3000, changeable: false, file: file(0x1000) },
            Mapping { range: 0x4000..0x5000, changeable: true, file: None },
            Mapping { range: 0x6000..0x7000, changeable: false, file: file(0x5000) },
        ];
        assert_eq!(parse(text), expected);
    }
}
