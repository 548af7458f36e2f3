//! Many inputs in one object, named after its content.
//!
//! The object is gzip. Inside, each input has a line `SHELF LENGTH` and then its bytes.

use std::fmt;
use std::io::{BufRead, BufReader, Read, Write};

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use forksrv::MAX_INPUT_LEN;
use serde::{Deserialize, Serialize};

const MAX_INPUTS: usize = 1024;
/// A batch is closed once its inputs have this many bytes.
const FULL: usize = 4 << 20;
const MAX_LINE: u64 = 64;
/// No batch of ours is larger, packed or not.
pub const MAX_BYTES: usize = FULL + MAX_INPUT_LEN + (1 << 20);
const HASH_BYTES: usize = 16;

/// Each has a folder in the store, so that `triage` fetches nothing but findings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Kind {
    Findings,
    Seeds,
    Inputs,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Findings => "findings",
            Self::Seeds => "seeds",
            Self::Inputs => "inputs",
        }
    }
}

/// A batch's kind, and the first half of its object's SHA-256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Name(pub Kind, pub u128);

impl Name {
    pub fn of(kind: Kind, object: &[u8]) -> Self {
        Self(kind, digest(object))
    }

    /// From `KIND-HASH`, as it is displayed.
    pub fn parse(text: &str) -> Option<Self> {
        let (kind, hash) = text.split_once('-')?;
        let kind = [Kind::Findings, Kind::Seeds, Kind::Inputs].into_iter().find(|it| it.name() == kind)?;
        Some(Self(kind, u128::from_str_radix(hash, 16).ok()?)).filter(|name| name.to_string() == text)
    }

    pub fn path(self) -> String {
        format!("{}/{:032x}", self.0.name(), self.1)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}-{:032x}", self.0.name(), self.1)
    }
}

pub fn digest(bytes: &[u8]) -> u128 {
    let digest = ring::digest::digest(&ring::digest::SHA256, bytes);
    digest.as_ref()[..HASH_BYTES].iter().fold(0, |hash, &byte| hash << 8 | u128::from(byte))
}

#[derive(Debug, PartialEq)]
pub struct Item {
    /// The name of the folder that it was saved in. From a store, it is any word.
    pub shelf: String,
    pub bytes: Vec<u8>,
}

#[derive(Debug, Default, PartialEq)]
pub struct Batch {
    pub items: Vec<Item>,
    pub bytes: usize,
}

impl Batch {
    pub fn add(&mut self, shelf: &str, bytes: Vec<u8>) {
        self.bytes += bytes.len();
        self.items.push(Item { shelf: shelf.into(), bytes });
    }

    pub fn is_full(&self) -> bool {
        self.items.len() >= MAX_INPUTS || self.bytes >= FULL
    }

    /// The same items give the same object on every host.
    pub fn pack(&self) -> Result<Vec<u8>> {
        let mut packer = GzEncoder::new(Vec::new(), Compression::default());
        for Item { shelf, bytes } in &self.items {
            packer.write_all(format!("{shelf} {}\n", bytes.len()).as_bytes())?;
            packer.write_all(bytes)?;
        }
        Ok(packer.finish()?)
    }

    /// Stops at the first sign that `object` is not what [`pack`](Self::pack) made under that name.
    pub fn unpack(name: Name, object: &[u8]) -> Result<Self> {
        ensure!(Name::of(name.0, object) == name, "its content does not match its name");
        let (mut stream, mut batch) = (BufReader::new(GzDecoder::new(object)), Self::default());
        loop {
            let mut line = String::new();
            if stream.by_ref().take(MAX_LINE).read_line(&mut line)? == 0 {
                return Ok(batch);
            }
            ensure!(!batch.is_full(), "it holds more than a batch may");
            let fields = line.strip_suffix('\n').and_then(|line| line.split_once(' '));
            let fields = fields.and_then(|(shelf, len)| Some((shelf, len.parse::<usize>().ok()?)));
            let (shelf, len) = fields.context("it is no batch")?;
            ensure!((1..=MAX_INPUT_LEN).contains(&len), "it holds an input of {len} bytes");
            let mut bytes = Vec::new();
            ensure!(stream.by_ref().take(len as u64).read_to_end(&mut bytes)? == len, "it is cut short");
            batch.add(shelf, bytes);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dice::Dice;

    fn unpack(object: &[u8]) -> Result<Batch> {
        Batch::unpack(Name::of(Kind::Inputs, object), object)
    }

    fn gzip(content: &[u8]) -> Vec<u8> {
        let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
        packer.write_all(content).and_then(|()| packer.finish()).unwrap()
    }

    #[test]
    fn a_batch_comes_back_whole_or_not_at_all() {
        let mut dice = Dice::new(1);
        for _ in 0..100 {
            let mut batch = Batch::default();
            for _ in 0..=dice.below(5) {
                batch.add("queue", (0..=dice.below(40)).map(|_| b"\n 1a\xff"[dice.below(5)]).collect());
            }
            let mut object = batch.pack().unwrap();
            let name = Name::of(Kind::Seeds, &object);
            assert_eq!(Name::parse(&name.to_string()), Some(name));
            assert_eq!(Batch::unpack(name, &object).unwrap(), batch);
            assert!(unpack(&object[..1 + dice.below(object.len() - 1)]).is_err());
            let at = dice.below(object.len());
            object[at] ^= 1 << dice.below(8);
            assert!(Batch::unpack(name, &object).is_err());
            assert!(unpack(&object).ok().is_none_or(|renamed| renamed == batch));
        }
    }

    #[test]
    fn a_name_is_the_start_of_the_sha_256() {
        assert_eq!(Name::of(Kind::Inputs, b"abc").path(), "inputs/ba7816bf8f01cfea414140de5dae2223");
    }

    #[test]
    fn a_forged_batch_cannot_take_much_memory() {
        assert_eq!(unpack(&gzip(&b"q 1\nx".repeat(MAX_INPUTS))).unwrap().items.len(), MAX_INPUTS);
        let too_many = b"q 1\nx".repeat(MAX_INPUTS + 1);
        for content in [&too_many[..], b"q 99999999999\nx", b"q 0\n", b"q 5\nx", b"q -1\n", &[b'q'; 1000]] {
            assert!(unpack(&gzip(content)).is_err());
        }
    }
}
