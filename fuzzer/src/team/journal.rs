//! All that the workers have told each other in this session, in one order.
//!
//! A record is two lengths, a piece of news, and the hits that go with it. It is in a file, so a worker that starts
//! late reads the same as the others did, and none has to keep the hits in memory.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::rc::Rc;

use anyhow::Result;
use forksrv::Hit;
use serde::Serialize;
use serde::de::DeserializeOwned;

const HEADER_LEN: usize = 2 * size_of::<u32>();

pub struct Journal {
    file: Rc<File>,
    /// How far this worker has read.
    pub position: u64,
}

/// The hits of a record, left where they are.
#[derive(Clone)]
pub struct FiledHits {
    file: Rc<File>,
    place: Range<u64>,
}

impl Journal {
    pub fn new(file: File) -> Self {
        Self { file: file.into(), position: 0 }
    }

    /// The next record, which must be there.
    pub fn read<T: DeserializeOwned>(&mut self) -> Result<(T, FiledHits)> {
        let mut header = [[0; 4]; 2];
        self.file.read_exact_at(header.as_flattened_mut(), self.position)?;
        let [news_len, hits_len] = header.map(|len| u64::from(u32::from_le_bytes(len)));
        let start = self.position + HEADER_LEN as u64;
        let news = decode(&self.file, &(start..start + news_len))?;
        Ok((news, self.pass(news_len, hits_len)))
    }

    /// Adds a record after the last one read. Its hits are sorted, and then take about two bytes each.
    pub fn write(&mut self, news: &impl Serialize, hits: &[Hit]) -> Result<FiledHits> {
        let (mut hits, mut last) = (hits.to_vec(), 0);
        hits.sort_unstable();
        let step = |hit: &Hit| (hit.slot - std::mem::replace(&mut last, hit.slot), hit.count);
        let parts = [encode(news)?, encode(&Vec::from_iter(hits.iter().map(step)))?];
        let header = parts.each_ref().map(|part| (part.len() as u32).to_le_bytes());
        self.file.write_all_at(&[header.as_flattened(), &parts[0], &parts[1]].concat(), self.position)?;
        Ok(self.pass(parts[0].len() as u64, parts[1].len() as u64))
    }

    fn pass(&mut self, news_len: u64, hits_len: u64) -> FiledHits {
        self.position += HEADER_LEN as u64 + news_len + hits_len;
        FiledHits { file: self.file.clone(), place: self.position - hits_len..self.position }
    }
}

impl FiledHits {
    pub fn read(&self) -> Result<Vec<Hit>> {
        let mut slot = 0;
        let hit = |(step, count)| {
            slot += step;
            Hit { slot, count }
        };
        Ok(decode::<Vec<(u32, u8)>>(&self.file, &self.place)?.into_iter().map(hit).collect())
    }
}

pub fn encode(value: &impl Serialize) -> Result<Vec<u8>> {
    Ok(postcard::to_vec(value)?)
}

fn decode<T: DeserializeOwned>(file: &File, place: &Range<u64>) -> Result<T> {
    let mut bytes = vec![0; (place.end - place.start) as usize];
    file.read_exact_at(&mut bytes, place.start)?;
    Ok(postcard::from_bytes(&bytes)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dice::Dice;

    #[test]
    fn a_reader_gets_what_was_written() {
        let (file, mut dice) = (tempfile::tempfile().unwrap(), Dice::new(3));
        let (mut writer, mut reader) = (Journal::new(file.try_clone().unwrap()), Journal::new(file));
        for number in 0..200u32 {
            let hit =
                |_| Hit { slot: dice.below(1 << (number % 33)) as u32, count: dice.between(1, 255) as u8 };
            let mut hits: Vec<Hit> = (0..number).map(hit).collect();
            let written = writer.write(&number, &hits).unwrap();
            hits.sort();
            assert_eq!(written.read().unwrap(), hits);
            let (news, filed) = reader.read::<u32>().unwrap();
            assert_eq!((news, filed.read().unwrap(), reader.position), (number, hits, writer.position));
        }
    }
}
