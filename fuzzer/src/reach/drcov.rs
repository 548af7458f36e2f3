//! The executed blocks in DynamoRIO's drcov format, version 2, which disassemblers' plug-ins read.

use std::io::{self, Write};

use super::Reach;
use crate::text;

/// The modules get made-up addresses this far apart. Readers go by offsets, which have 32 bits.
const MODULE_SPACING: u64 = 1 << 32;

pub fn write(reach: &Reach, out: &mut dyn Write) -> io::Result<()> {
    let modules = || reach.graph.modules.iter().zip(0..=u16::MAX);
    writeln!(out, "DRCOV VERSION: 2\nDRCOV FLAVOR: ptfuzz")?;
    writeln!(
        out,
        "Module Table: version 2, count {}\nColumns: id, base, end, entry, path",
        modules().count()
    )?;
    let mut records = Vec::new();
    for (module, id) in modules() {
        let base = (u64::from(id) + 1) * MODULE_SPACING;
        let end = base + module.code.blocks().last().map_or(0, |block| u64::from(block.end));
        // The format has no quoting, and readers split at this.
        let path = text::path(module.path).replace(", ", ",_");
        writeln!(out, "{id}, {base:#018x}, {end:#018x}, {:#018x}, {path}", 0)?;
        for block in module.nodes.clone().filter(|&node| reach.executed[node]).map(|it| reach.graph.block(it))
        {
            for start in (block.start..block.end).step_by(u16::MAX.into()) {
                records.push((start, u16::try_from(block.end - start).unwrap_or(u16::MAX), id));
            }
        }
    }
    writeln!(out, "BB Table: {} bbs", records.len())?;
    records.into_iter().try_for_each(|(start, len, id)| {
        out.write_all(&[&start.to_le_bytes()[..], &len.to_le_bytes(), &id.to_le_bytes()].concat())
    })
}
