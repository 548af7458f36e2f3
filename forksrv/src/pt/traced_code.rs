//! All that a decoder needs beside a trace, and how it is kept on disk.

use std::ops::Range;
use std::path::Path;
use std::{fs, io};

use pt_decoder::Image;

/// The code that a target's traces run through.
#[derive(Clone, Debug)]
pub struct TracedCode {
    /// The address filters; none means all user code.
    pub filter: Vec<Range<u64>>,
    /// Code within them, by address.
    pub segments: Vec<(u64, Vec<u8>)>,
}

impl TracedCode {
    /// The code as decoders take it.
    pub fn image(&self) -> Image {
        let mut image = Image::default();
        self.segments.iter().for_each(|(address, bytes)| image.add(*address, bytes.clone()));
        image
    }

    /// Writes a file for each segment and a `case.json`, as the decoder's benchmark reads them.
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::create_dir_all(folder)?;
        let mut segments = Vec::new();
        for (address, bytes) in &self.segments {
            let (vaddr, file) = (format!("{address:#x}"), format!("code-{address:#x}.bin"));
            fs::write(folder.join(&file), bytes)?;
            segments.push(serde_json::json!({ "file": file, "vaddr": vaddr }));
        }
        let ends = |range: &Range<u64>| [range.start, range.end].map(|end| format!("{end:#x}"));
        let filter: Vec<_> = self.filter.iter().map(ends).collect();
        let case = serde_json::json!({ "segments": segments, "ip_filter": filter });
        fs::write(folder.join("case.json"), format!("{case:#}\n"))
    }
}
