//! A folder that holds code, as `case.json` lists it, and traces of that code.

use std::fs;
use std::ops::Range;
use std::path::Path;

use pt_decoder::Image;
use serde_json::Value;

pub struct Case {
    pub segments: Vec<(u64, Vec<u8>)>,
    pub filter: Vec<Range<u64>>,
    /// Every `*.pt` file, in order of name.
    pub traces: Vec<Vec<u8>>,
}

pub fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&read(path)).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub fn read(path: &Path) -> Vec<u8> {
    fs::read(path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

pub fn hex(value: &Value) -> u64 {
    let digits = value.as_str().and_then(|text| text.strip_prefix("0x"));
    digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()).expect("an address like \"0x1000\"")
}

impl Case {
    pub fn load(folder: &Path) -> Self {
        let json = read_json(&folder.join("case.json"));
        let list =
            |key: &str| json[key].as_array().unwrap_or_else(|| panic!("case.json has no {key}")).iter();
        let file = |segment: &Value| read(&folder.join(segment["file"].as_str().expect("a file name")));
        let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "pt"));
        paths.sort();
        Self {
            segments: list("segments").map(|segment| (hex(&segment["vaddr"]), file(segment))).collect(),
            filter: list("ip_filter").map(|range| hex(&range[0])..hex(&range[1])).collect(),
            traces: paths.iter().map(|path| read(path)).collect(),
        }
    }

    pub fn image(&self) -> Image {
        let mut image = Image::default();
        for (address, bytes) in &self.segments {
            image.add(*address, bytes.clone());
        }
        image
    }
}
