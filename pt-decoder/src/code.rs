//! Where the decoder gets machine code from.

/// The memory of the traced program. The decoder reads it only for code that it has not met before.
pub trait Code {
    /// Copies the bytes at `address` to the start of `into` and returns how many: 0 if nothing is there.
    /// It may stop early, say at the end of a page; the decoder then asks for the rest.
    fn read(&mut self, address: u64, into: &mut [u8]) -> usize;
}

/// [`Code`] made of byte strings at fixed addresses. Where two overlap, the later one counts.
#[derive(Clone, Debug, Default)]
pub struct Image {
    segments: Vec<(u64, Vec<u8>)>,
}

impl Image {
    /// Places `bytes` at `address`.
    pub fn add(&mut self, address: u64, bytes: Vec<u8>) {
        self.segments.push((address, bytes));
    }
}

impl Code for Image {
    fn read(&mut self, address: u64, into: &mut [u8]) -> usize {
        let mut room = into.len() as u64;
        for (start, bytes) in self.segments.iter().rev() {
            if *start > address {
                room = room.min(start - address);
            } else if address - start < bytes.len() as u64 {
                let rest = &bytes[(address - start) as usize..];
                let len = rest.len().min(room as usize);
                into[..len].copy_from_slice(&rest[..len]);
                return len;
            }
        }
        0
    }
}

/// Reads until `into` is full or the code ends, and returns how many bytes that gave.
pub(crate) fn read_fully(code: &mut dyn Code, address: u64, into: &mut [u8]) -> usize {
    let mut filled = 0;
    while filled < into.len() {
        match code.read(address.wrapping_add(filled as u64), &mut into[filled..]) {
            0 => break,
            len => filled += len.min(into.len() - filled),
        }
    }
    filled
}
