//! The records of a program's log, and their bytes.
//!
//! A record is a kind byte, a length byte, that many bytes of fields and a checksum. Each checksum is seeded with the
//! one before, so it vouches for the whole log up to there.

use twox_hash::XxHash3_64;

use crate::table::ContentHash;
use crate::{Edge, Location, ModuleId};

const EDGE: u8 = 1;
const MODULE: u8 = 2;
const MAX_FIELDS: usize = u8::MAX as usize;

/// Something that takes the next free slots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Record {
    /// An edge first seen at run time.
    Edge(Edge),
    /// A module loaded after the start, with one slot for each of its static edges.
    Module { content: ContentHash, slots: u32, name: String },
}

impl Record {
    /// The bytes that follow a record with the checksum `previous`, and their own checksum.
    pub fn encode(&self, previous: u64) -> (Vec<u8>, u64) {
        let mut bytes = vec![0, 0];
        match self {
            Self::Edge(edge) => {
                bytes[0] = EDGE;
                for end in [edge.from, edge.to] {
                    bytes.extend(end.module.0.to_le_bytes());
                    bytes.extend(end.offset.to_le_bytes());
                }
            }
            Self::Module { content, slots, name } => {
                bytes[0] = MODULE;
                bytes.extend(content.0.to_le_bytes());
                bytes.extend(slots.to_le_bytes());
                let room = MAX_FIELDS - (bytes.len() - 2);
                bytes.extend(&name.as_bytes()[..name.floor_char_boundary(room)]);
            }
        }
        bytes[1] = (bytes.len() - 2) as u8;
        let checksum = XxHash3_64::oneshot_with_seed(previous, &bytes);
        bytes.extend(checksum.to_le_bytes());
        (bytes, checksum)
    }

    /// The record at the start of `bytes`, its length and its checksum, unless it is torn or damaged.
    pub fn decode(bytes: &[u8], previous: u64) -> Option<(Self, usize, u64)> {
        let &[kind, len] = bytes.first_chunk()?;
        let (body, mut rest) = bytes.split_at_checked(2 + usize::from(len))?;
        let checksum = u64::from_le_bytes(take(&mut rest)?);
        if checksum != XxHash3_64::oneshot_with_seed(previous, body) {
            return None;
        }
        let fields = &mut &body[2..];
        let record = match kind {
            EDGE => Self::Edge(Edge { from: location(fields)?, to: location(fields)? }),
            MODULE => Self::Module {
                content: ContentHash(u128::from_le_bytes(take(fields)?)),
                slots: u32::from_le_bytes(take(fields)?),
                name: String::from_utf8_lossy(fields).into_owned(),
            },
            _ => return None,
        };
        Some((record, bytes.len() - rest.len(), checksum))
    }
}

fn location(fields: &mut &[u8]) -> Option<Location> {
    Some(Location {
        module: ModuleId(u32::from_le_bytes(take(fields)?)),
        offset: u64::from_le_bytes(take(fields)?),
    })
}

fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (first, rest) = bytes.split_first_chunk()?;
    *bytes = rest;
    Some(*first)
}
