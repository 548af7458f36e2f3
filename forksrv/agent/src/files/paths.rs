//! Paths in `/proc` that name the main process by the id that it only goes by.

use core::fmt::Write;

use arrayvec::{ArrayString, ArrayVec};

use crate::Agent;
use crate::calls::Call;
use crate::machine::kernel::{Argument, Reply};
use crate::machine::user;

impl Agent {
    /// Makes `call`, whose argument `index` is a path or null.
    pub fn forward_with_path(&mut self, call: &Call, index: usize) -> Reply {
        let path = if call.args[index] == 0 { &[] } else { user::path(call.args[index])? };
        self.look_up(call, path, |agent| match agent.real_path(path) {
            Some(real) => call.forward_with(index, real.as_slice().word()),
            None => call.forward(),
        })
    }

    fn real_path(&self, path: &[u8]) -> Option<ArrayVec<u8, 128>> {
        let rest = path.strip_prefix(b"/proc/")?;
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
