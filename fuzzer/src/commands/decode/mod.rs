//! `ptfuzz decode`: the edges of a recorded Intel PT trace.

mod mapped_code;
mod perf_data;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, bail, ensure};
use pt_decoder::{Decoder, Edge, ErrorKind, reference};
use tracing::{info, warn};

use self::mapped_code::MappedCode;
use self::perf_data::{Recording, Stream};
use crate::text;

/// Traces are read this much at a time, so that their size does not matter.
const PIECE_LEN: u64 = 1 << 18;

#[derive(clap::Args)]
#[command(after_help = "Prints FROM TO COUNT for each edge, the addresses in hexadecimal. \
    If part of the trace cannot be decoded, prints the edges of the rest and exits with 1.")]
pub struct Args {
    /// Raw Intel PT bytes, or a perf.data file from `perf record -e intel_pt//u`
    trace: PathBuf,
    /// Code that ran: the bytes of FILE, placed at ADDR (repeatable) [default: the files that perf.data names]
    #[arg(long, value_name = "FILE@0xADDR", value_parser = parse_code)]
    code: Vec<(PathBuf, u64)>,
    /// An address range that the trace was filtered to, END not included (repeatable)
    #[arg(long = "range", value_name = "0xSTART-0xEND", value_parser = parse_range)]
    ranges: Vec<Range<u64>>,
    /// Decode with Intel's libipt, which is much slower and holds the whole trace in memory
    #[arg(long)]
    reference: bool,
    /// Decode N times, and report the speed of the first time and of the rest
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    repeat: Option<u32>,
}

fn parse_address(text: &str) -> Result<u64, String> {
    let address = text.strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
    address.ok_or_else(|| format!("{text:?} is not an address; write it like 0x400000"))
}

fn parse_code(text: &str) -> Result<(PathBuf, u64), String> {
    let (file, address) = text.rsplit_once('@').ok_or("add the file's address, as in code.bin@0x400000")?;
    Ok((file.into(), parse_address(address)?))
}

fn parse_range(text: &str) -> Result<Range<u64>, String> {
    let (start, end) = text.split_once('-').ok_or("give both ends, as in 0x400000-0x427000")?;
    let range = parse_address(start)?..parse_address(end)?;
    if range.is_empty() { Err("the end must be above the start".into()) } else { Ok(range) }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut job = Job::open(&args).with_context(|| format!("cannot decode {}", text::path(&args.trace)))?;
    let mut decoder = (!args.reference).then(|| Decoder::new(&args.ranges));
    let mut outcome = job.decode(decoder.as_mut())?;
    // Nothing in a raw trace says whether returns are compressed, but if they are, the fast decoder fails.
    if decoder.is_some() && outcome.errors > 0 {
        let mut with_stack = Decoder::with_return_compression(&args.ranges);
        let second = job.decode(Some(&mut with_stack))?;
        if second.errors < outcome.errors || outcome.met_compressed_return {
            (decoder, outcome) = (Some(with_stack), second);
        }
    }
    if let Some(repeat) = args.repeat {
        let megabytes = job.streams.iter().map(len_of).sum::<u64>() as f64 / 1e6;
        info!("first time: {:.1} MB/s", megabytes / outcome.seconds);
        let later = (1..repeat).map(|_| Ok(job.decode(decoder.as_mut())?.seconds)).sum::<Result<f64>>()?;
        if repeat > 1 {
            info!("{} more times: {:.1} MB/s", repeat - 1, megabytes * f64::from(repeat - 1) / later);
        }
    }
    outcome.print()?;
    Ok(ExitCode::SUCCESS)
}

/// Opening anything else could block for ever, and a trace is read more than once.
fn open_regular_file(path: &Path) -> Result<(File, u64)> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a regular file");
    Ok((File::open(path)?, metadata.len()))
}

struct Job<'a> {
    file: File,
    streams: Vec<Stream>,
    code: MappedCode,
    filter: &'a [Range<u64>],
}

impl<'a> Job<'a> {
    fn open(args: &'a Args) -> Result<Self> {
        let (file, len) = open_regular_file(&args.trace)?;
        ensure!(len > 0, "it is empty");
        let recording = perf_data::read(BufReader::new(&file), len)?;
        let Recording { streams, mappings, lost_data } = match recording {
            Some(recording) => recording,
            None => Recording { streams: vec![vec![Range { start: 0, end: len }]], ..Recording::default() },
        };
        if lost_data {
            warn!(
                "perf's buffer filled, so the recording has gaps; record with a larger one, as in `-m,64M`"
            );
        }
        let mut code = MappedCode::new(mappings);
        for (path, address) in &args.code {
            code.place(path, *address)
                .with_context(|| format!("cannot read the code in {}", text::path(path)))?;
        }
        Ok(Self { file, streams, code, filter: &args.ranges })
    }

    /// Decodes every stream once, with libipt if there is no `decoder`.
    fn decode(&mut self, mut decoder: Option<&mut Decoder>) -> Result<Outcome> {
        let mut outcome = Outcome::default();
        for stream in &self.streams {
            let edges = if let Some(decoder) = &mut decoder {
                let started = Instant::now();
                decoder.begin();
                for_each_piece(&self.file, stream, |piece| decoder.feed(piece, &mut self.code))?;
                let summary = decoder.finish();
                outcome.seconds += started.elapsed().as_secs_f64();
                let first_kind = summary.first_error.map(|error| error.kind);
                let advice = match first_kind {
                    Some(ErrorKind::NoCode(address)) => self.code.explain_absence(address),
                    _ => String::new(),
                };
                outcome.met_compressed_return |= matches!(first_kind, Some(ErrorKind::CompressedReturn(_)));
                outcome.cut_short |= summary.cut_short;
                let message = summary.first_error.map(|error| format!("{error}{advice}"));
                outcome.add_faults(summary.overflows, summary.errors, message);
                decoder.sorted_edges()
            } else {
                let started = Instant::now();
                let (mut trace, len) = (Vec::new(), len_of(stream));
                trace.try_reserve_exact(len as usize).ok().with_context(|| {
                    format!("there is no memory for {len} bytes of trace at once; leave out --reference")
                })?;
                for_each_piece(&self.file, stream, |piece| trace.extend_from_slice(piece))?;
                let decoded = reference::decode(&trace, self.filter, &mut self.code);
                outcome.seconds += started.elapsed().as_secs_f64();
                outcome.add_faults(decoded.overflows, decoded.errors, decoded.first_error);
                decoded.edges
            };
            for Edge { from, to, count } in edges {
                *outcome.counts.entry((from, to)).or_default() += count;
            }
        }
        Ok(outcome)
    }
}

fn len_of(stream: &Stream) -> u64 {
    stream.iter().map(|part| part.end - part.start).sum()
}

fn for_each_piece(file: &File, stream: &Stream, mut take: impl FnMut(&[u8])) -> Result<()> {
    let mut piece = Vec::new();
    for part in stream {
        for start in part.clone().step_by(PIECE_LEN as usize) {
            piece.resize(PIECE_LEN.min(part.end - start) as usize, 0);
            file.read_exact_at(&mut piece, start).context("cannot read the trace")?;
            take(&piece);
        }
    }
    Ok(())
}

/// The sum of all streams.
#[derive(Default)]
struct Outcome {
    counts: BTreeMap<(u64, u64), u64>,
    overflows: u64,
    errors: u64,
    first_error: Option<String>,
    met_compressed_return: bool,
    cut_short: bool,
    seconds: f64,
}

impl Outcome {
    fn add_faults(&mut self, overflows: u64, errors: u64, first_error: Option<String>) {
        self.overflows += overflows;
        self.errors += errors;
        self.first_error = self.first_error.take().or(first_error);
    }

    /// Prints the edges, and then fails if there were errors.
    fn print(self) -> Result<()> {
        let mut stdout = BufWriter::new(io::stdout().lock());
        for ((from, to), count) in self.counts {
            writeln!(stdout, "{}", Edge { from, to, count })?;
        }
        stdout.flush()?;
        if self.overflows > 0 {
            warn!("overflows: {}; the CPU dropped packets there, so some hits are missing", self.overflows);
        }
        if self.cut_short {
            warn!("the trace ends in the middle of a packet");
        }
        match self.first_error {
            Some(first) => bail!("parts of the trace were skipped: {}; the first {first}", self.errors),
            None => Ok(()),
        }
    }
}
