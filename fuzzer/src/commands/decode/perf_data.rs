//! Finds the Intel PT bytes and the executable mappings in a perf.data file.
//!
//! The `linux-perf-data` crate is not used because it allocates whatever a size field claims and copies all
//! trace data into memory. Here only the places of the data are kept, each checked against the file's length.

use std::ffi::OsStr;
use std::io::{BufReader, Read, Seek};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result, bail, ensure};

use super::mapped_code::Mapping;

const MAGIC: &[u8; 8] = b"PERFILE2";
const PIPE_HEADER_LEN: u64 = 16;
/// The file header, as far as the place of the data section.
const HEADER_LEN: usize = 56;
const RECORD_HEADER_LEN: usize = 8;

const MMAP: u32 = 1;
const MMAP2: u32 = 10;
const AUX: u32 = 11;
const AUXTRACE_INFO: u32 = 70;
const AUXTRACE: u32 = 71;
const COMPRESSED: u32 = 81;
const COMPRESSED2: u32 = 83;

const MISC_CPU_MODE: u16 = 7;
const MISC_USER: u16 = 2;
const MISC_MMAP_DATA: u16 = 1 << 13;
const AUX_TRUNCATED: u64 = 1;
const AUXTRACE_INTEL_PT: u32 = 1;

/// The parts of a file that, joined, are one unbroken trace.
pub type Stream = Vec<Range<u64>>;

#[derive(Default)]
pub struct Recording {
    pub streams: Vec<Stream>,
    /// Executable, in user space, of every process.
    pub mappings: Vec<Mapping>,
    /// A buffer filled, and tracing paused until perf had emptied it.
    pub lost_data: bool,
}

/// The data of one AUXTRACE record.
struct Chunk {
    /// Which CPU's or thread's buffer it is from, and where in all that the buffer ever held.
    buffer: u32,
    position: u64,
    in_file: Range<u64>,
}

fn field<const LEN: usize>(bytes: &[u8], at: usize) -> Result<[u8; LEN]> {
    bytes.get(at..).and_then(|rest| rest.first_chunk().copied()).context("it is too short")
}

fn u32_at(bytes: &[u8], at: usize) -> Result<u32> {
    field(bytes, at).map(u32::from_le_bytes)
}

fn u64_at(bytes: &[u8], at: usize) -> Result<u64> {
    field(bytes, at).map(u64::from_le_bytes)
}

/// Reads a file of `file_len` bytes from its start. Returns `None` if it is not a perf.data file.
pub fn read(mut file: BufReader<impl Read + Seek>, file_len: u64) -> Result<Option<Recording>> {
    let mut header = Vec::new();
    file.by_ref().take(HEADER_LEN as u64).read_to_end(&mut header)?;
    if !header.starts_with(MAGIC) {
        return Ok(None);
    }
    ensure!(
        u64_at(&header, 8).ok() != Some(PIPE_HEADER_LEN),
        "perf wrote it to a pipe; record with `-o FILE` instead"
    );
    ensure!(header.len() == HEADER_LEN, "its header is cut short");
    let (mut at, data_len) = (u64_at(&header, 40)?, u64_at(&header, 48)?);
    ensure!(data_len > 0, "it holds no records; was `perf record` killed before it could finish the file?");
    let end = at.checked_add(data_len).filter(|&end| end <= file_len);
    let end = end.context("its records reach past its end; was it copied in full?")?;
    file.seek(std::io::SeekFrom::Start(at))?;

    let mut contents = Contents::default();
    let mut record = Vec::new();
    while at < end {
        let next = contents.read_record(&mut file, at..end, &mut record);
        at = next.with_context(|| format!("the record at offset {at:#x}"))?;
    }
    ensure!(
        contents.is_intel_pt && !contents.chunks.is_empty(),
        "it holds no Intel PT data; record with `perf record -e intel_pt//u`"
    );
    Ok(Some(Recording { streams: join(contents.chunks), ..contents.recording }))
}

#[derive(Default)]
struct Contents {
    recording: Recording,
    chunks: Vec<Chunk>,
    is_intel_pt: bool,
}

impl Contents {
    /// Reads the record at the start of `rest`, where `file` is, and returns the offset of the next.
    fn read_record(
        &mut self,
        file: &mut BufReader<impl Read + Seek>,
        rest: Range<u64>,
        record: &mut Vec<u8>,
    ) -> Result<u64> {
        record.resize(RECORD_HEADER_LEN, 0);
        file.read_exact(record)?;
        let (kind, misc) = (u32_at(record, 0)?, u16::from_le_bytes(field(record, 4)?));
        let len = usize::from(u16::from_le_bytes(field(record, 6)?));
        let mut next = rest.start + len as u64;
        ensure!(len >= RECORD_HEADER_LEN && next <= rest.end, "its size is wrong, so the file is damaged");
        record.resize(len, 0);
        file.read_exact(&mut record[RECORD_HEADER_LEN..])?;

        let is_user_code = misc & MISC_CPU_MODE == MISC_USER && misc & MISC_MMAP_DATA == 0;
        match kind {
            MMAP if is_user_code => self.add_mapping(record, 40)?,
            MMAP2 if is_user_code => self.add_mapping(record, 72)?,
            AUX => self.recording.lost_data |= u64_at(record, 24)? & AUX_TRUNCATED != 0,
            AUXTRACE_INFO => self.is_intel_pt = u32_at(record, 8)? == AUXTRACE_INTEL_PT,
            AUXTRACE => {
                // The trace follows the record, whose size does not count it.
                let size = u64_at(record, 8)?;
                ensure!(
                    size <= rest.end - next,
                    "its trace reaches past the last record, so the file is damaged"
                );
                let (position, buffer) = (u64_at(record, 16)?, u32_at(record, 32)?);
                self.chunks.push(Chunk { buffer, position, in_file: next..next + size });
                file.seek_relative(size as i64)?;
                next += size;
            }
            COMPRESSED | COMPRESSED2 => bail!("it is compressed; record without `-z`"),
            _ => {}
        }
        Ok(next)
    }

    fn add_mapping(&mut self, record: &[u8], path_at: usize) -> Result<()> {
        let (start, len, file_offset) = (u64_at(record, 16)?, u64_at(record, 24)?, u64_at(record, 32)?);
        let path = record.get(path_at..).and_then(|rest| rest.split(|&byte| byte == 0).next());
        let path = OsStr::from_bytes(path.context("it is too short")?).into();
        self.recording.mappings.push(Mapping { start, end: start.saturating_add(len), file_offset, path });
        Ok(())
    }
}

fn join(mut chunks: Vec<Chunk>) -> Vec<Stream> {
    const MAX_PADDING: u64 = 7;
    chunks.retain(|chunk| !chunk.in_file.is_empty());
    chunks.sort_by_key(|chunk| (chunk.buffer, chunk.position));
    let mut streams = Vec::new();
    let mut stream = Stream::new();
    for (index, chunk) in chunks.iter().enumerate() {
        let Range { start, end } = chunk.in_file;
        // perf pads a chunk to a multiple of eight bytes. Only the next one's position tells by how much.
        let next = chunks.get(index + 1).filter(|next| next.buffer == chunk.buffer);
        let unpadded = next.map(|next| next.position - chunk.position);
        match unpadded.filter(|len| ((end - start).saturating_sub(MAX_PADDING)..=end - start).contains(len)) {
            Some(len) => stream.push(start..start + len),
            None => {
                stream.push(start..end);
                streams.push(std::mem::take(&mut stream));
            }
        }
    }
    streams
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};
    use std::path::Path;
    use std::time::{Duration, Instant};

    use rand::rngs::SmallRng;
    use rand::{RngExt, SeedableRng};

    use super::*;

    fn shared(name: &str) -> Option<Vec<u8>> {
        let path =
            Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/pt-traces/packets-only").join(name);
        let bytes = std::fs::read(&path).ok();
        if bytes.is_none() {
            let _ = writeln!(std::io::stderr(), "SKIPPED: no recording at {}", path.display());
        }
        bytes
    }

    fn parse(bytes: &[u8]) -> Result<Option<Recording>> {
        read(BufReader::new(Cursor::new(bytes)), bytes.len() as u64)
    }

    #[test]
    fn a_real_recording_gives_its_two_streams() {
        let Some(file) = shared("recording.perf.data") else { return };
        let recording = parse(&file).unwrap().unwrap();
        let bytes_of = |stream: &Stream| -> Vec<u8> {
            stream.iter().flat_map(|part| &file[part.start as usize..part.end as usize]).copied().collect()
        };
        let streams: Vec<_> = recording.streams.iter().map(bytes_of).collect();
        assert!(streams == ["perf_file_cpu0.pt", "perf_file_cpu3.pt"].map(|name| shared(name).unwrap()));
        assert!(recording.mappings.iter().any(|mapping| mapping.path == Path::new("[vdso]")));
    }

    /// One record of each kind that is read, with small numbers in every field.
    fn small_recording() -> Vec<u8> {
        let mut data = Vec::new();
        for (kind, words, trailing) in [(AUXTRACE_INFO, 2, 0), (MMAP, 6, 0), (MMAP2, 10, 0), (AUX, 3, 0)]
            .into_iter()
            .chain([(AUXTRACE, 5, 1); 3])
        {
            data.extend((u64::from(kind) | u64::from(MISC_USER) << 32 | (8 + 8 * words) << 48).to_le_bytes());
            data.extend((0..words).flat_map(|_| 1u64.to_le_bytes()).chain(vec![0; trailing]));
        }
        let header = [HEADER_LEN, 0, 0, 0, HEADER_LEN, data.len()].map(|word| (word as u64).to_le_bytes());
        [MAGIC, header.as_flattened(), &data].concat()
    }

    /// `PTFUZZ_TEST_SECONDS` keeps it going for that long.
    #[test]
    fn damage_gives_an_error_or_places_within_the_file() {
        let seconds = std::env::var("PTFUZZ_TEST_SECONDS").map_or(0, |text| text.parse().unwrap());
        let deadline = Instant::now() + Duration::from_secs(seconds);
        let originals: Vec<_> =
            [small_recording()].into_iter().chain(shared("recording.perf.data")).collect();
        let (mut accepted, mut refused) = (0, 0);
        for seed in (0..).take_while(|&seed| seed < 5000 || Instant::now() < deadline) {
            let rng = &mut SmallRng::seed_from_u64(seed);
            let mut file = originals[usize::from(seed % 8 == 0) % originals.len()].clone();
            for _ in 0..1 << rng.random_range(0..5) {
                let value =
                    [rng.random(), u64::MAX, 1 << 63, rng.random_range(0..100)][rng.random_range(0..4)];
                let (at, len) = (rng.random_range(8..file.len() - 8), 1 << rng.random_range(0..4));
                file[at..at + len].copy_from_slice(&value.to_le_bytes()[..len]);
            }
            if rng.random_ratio(1, 10) {
                file.truncate(rng.random_range(8..file.len()));
            }
            let Ok(Some(recording)) = parse(&file) else {
                refused += 1;
                continue;
            };
            accepted += 1;
            let parts = || recording.streams.iter().flatten();
            assert!(
                parts().all(|part| part.start <= part.end && part.end <= file.len() as u64),
                "seed {seed}"
            );
            assert!(
                parts().map(|part| part.end - part.start).sum::<u64>() <= file.len() as u64,
                "seed {seed}"
            );
            let starts: Vec<_> = recording.mappings.iter().map(|mapping| mapping.start).collect();
            let code = super::super::MappedCode::new(recording.mappings);
            starts.into_iter().for_each(|start| drop(code.explain_absence(start)));
        }
        assert!(accepted > 500 && refused > 500, "{accepted} accepted, {refused} refused");
    }
}
