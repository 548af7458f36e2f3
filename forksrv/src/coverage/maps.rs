//! A process's executable mappings, and the modules that they belong to.

use std::ops::Range;
use std::path::{Path, PathBuf};

use nix::unistd::Pid;

use crate::procfs::Region;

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
    executable_among(&Region::all_of(pid))
}

/// Whether the user's `name` means this file: its name, or that up to a dot, as `libxml2` for `libxml2.so.2`.
pub fn is_named(path: &Path, name: &str) -> bool {
    let file = path.file_name().unwrap_or_default().to_string_lossy();
    let name = name.rsplit('/').next().unwrap_or(name);
    file.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
}

fn executable_among(regions: &[Region]) -> Vec<Mapping> {
    let mut mappings = Vec::new();
    // The file that is being listed, its lowest address, and its latest offset.
    let mut module = (Path::new(""), 0, 0);
    for region in regions {
        if region.is_file() {
            let continues = region.name == module.0 && region.offset >= module.2;
            module = (&region.name, if continues { module.1 } else { region.range.start }, region.offset);
        }
        if region.is_executable {
            let changeable = region.is_writable || region.is_shared || !region.is_file();
            let file = region.is_file().then(|| (region.name.clone(), module.1));
            mappings.push(Mapping { range: region.range.clone(), changeable, file });
        }
    }
    mappings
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
        assert_eq!(executable_among(&Region::all_in(text)), expected);
    }
}
