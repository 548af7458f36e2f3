//! The oracle for recovery: what binutils says about a file that still has its symbols.

use std::collections::BTreeSet;
use std::path::Path;

use crate::tool;

/// One line of the disassembly.
pub struct Line {
    pub offset: u64,
    pub function: String,
    mnemonic: String,
    target: Option<u64>,
}

impl Line {
    pub fn is_indirect_jump(&self) -> bool {
        self.mnemonic == "jmp" && self.target.is_none()
    }
}

fn hex(text: &str) -> Option<u64> {
    u64::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()
}

pub fn disassemble(file: &Path) -> Vec<Line> {
    let headers = tool("readelf -lW", file);
    let first_load = headers.lines().find(|line| line.trim().starts_with("LOAD")).unwrap();
    let base = hex(first_load.split_whitespace().nth(2).unwrap()).unwrap();
    let mut function = "";
    let mut lines = Vec::new();
    let listing = tool("objdump -d --no-show-raw-insn", file);
    for line in listing.lines() {
        if let Some((_, name)) = line.strip_suffix(">:").and_then(|line| line.split_once('<')) {
            function = name.split('.').next().unwrap();
        } else if let Some((address, text)) = line.split_once(":\t") {
            let mut words = text.split_whitespace().skip_while(|word| ["bnd", "notrack"].contains(word));
            lines.push(Line {
                offset: hex(address).unwrap() - base,
                function: function.into(),
                mnemonic: words.next().unwrap().into(),
                target: words.next().and_then(hex).map(|target| target.wrapping_sub(base)),
            });
        }
    }
    lines
}

/// Both edges of every conditional branch.
pub fn conditional_edges(lines: &[Line]) -> BTreeSet<(u64, u64)> {
    let is_conditional = |name: &str| name.starts_with('j') && name != "jmp" || name.starts_with("loop");
    (lines.windows(2).filter(|pair| is_conditional(&pair[0].mnemonic)))
        .flat_map(|pair| [(pair[0].offset, pair[0].target.unwrap()), (pair[0].offset, pair[1].offset)])
        .collect()
}
