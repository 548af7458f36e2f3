//! Paths in `/proc` that name the main process by the id that it only goes by.

use core::fmt::Write;

use arrayvec::{ArrayString, ArrayVec};

use crate::Agent;
use crate::calls::Call;
use crate::machine::kernel::{Argument, Reply};
use crate::machine::user;

impl Agent {
    /// Hands `call` to the kernel. Its argument `index`, if any, is a path.
    pub fn forward_with_path(&self, call: &Call, index: Option<usize>) -> Reply {
        match index.and_then(|index| Some((index, self.real_path(call.args[index])?))) {
            Some((index, path)) => call.forward_with(index, path.as_slice().word()),
            None => call.forward(),
        }
    }

    fn real_path(&self, address: u64) -> Option<ArrayVec<u8, 128>> {
        let rest = (address != 0).then(|| user::path(address).ok())??.strip_prefix(b"/proc/")?;
        let (id, rest) = rest.split_at(rest.iter().position(|&byte| byte == b'/').unwrap_or(rest.len()));
        let (_, real) = self.ids.renamed().filter(|&(seen, _)| number(id) == Some(seen))?;
        let mut start = ArrayString::<16>::new();
        write!(start, "/proc/{real}").ok()?;
        let mut path = ArrayVec::new();
        [start.as_bytes(), rest, &[0]].iter().try_for_each(|part| path.try_extend_from_slice(part)).ok()?;
        Some(path)
    }
}

/// The number that a part of a path spells.
pub fn number(name: &[u8]) -> Option<u32> {
    str::from_utf8(name).ok()?.parse().ok()
}
