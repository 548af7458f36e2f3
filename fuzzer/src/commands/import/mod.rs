//! `ptfuzz import`: seeds for a daemon, from what its clients sent in a packet capture.

mod capture;
mod flows;
mod packet;
mod stream;

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use forksrv::Listen;
use forksrv::conversation::SEPARATOR;
use tracing::warn;

use self::capture::End;
use self::flows::Flows;
use self::packet::Dissector;
use crate::inputs::Form;
use crate::progress::Progress;
use crate::{signals, text};

/// What a client sends beyond this is left out, as a campaign would by default.
const MAX_SEED_LEN: usize = 1 << 20;
/// What keeping a segment or datagram takes beside its bytes.
const RECORD_OVERHEAD: usize = 64;
/// When unfinished flows take more than this, the stalest become seeds as they are.
const MEMORY_LIMIT: usize = 64 << 20;
/// The most servers that the summary names.
const LISTED_SERVERS: usize = 10;

#[derive(clap::Args)]
pub struct Args {
    /// A pcap or pcapng file, or - for stdin
    capture: PathBuf,
    /// The folder for the seeds; what it holds already stays
    #[arg(short, value_name = "DIR")]
    output: PathBuf,
    /// Take only what was sent to a server on this port
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    port: Option<u16>,
}

/// What one client has sent.
#[derive(Default)]
struct Seed {
    messages: Vec<Vec<u8>>,
    /// The capture lacks some of it, or it was too long.
    is_partial: bool,
}

/// What reading a capture has shown.
struct Survey {
    end: End,
    frames: usize,
    unknown_links: BTreeSet<i32>,
}

/// Gives `keep` each seed with its server's socket, while the capture is still being read.
fn extract(
    file: impl Read + Send,
    mut flows: Flows,
    mut keep: impl FnMut(Listen, Seed) -> Result<()>,
) -> Result<Survey> {
    let (mut dissector, mut frames) = (Dissector::default(), 0);
    let mut hand_over =
        |flows: &mut Flows| flows.finished.drain(..).try_for_each(|(to, seed)| keep(to, seed));
    let end = capture::read(file, |link, frame| {
        frames += 1;
        dissector.dissect(link, frame).inspect(|packet| flows.add(packet));
        hand_over(&mut flows)
    })?;
    flows.shrink_to(0);
    hand_over(&mut flows)?;
    Ok(Survey { end, frames, unknown_links: dissector.unknown_links })
}

/// The folder of seeds, and what has been put in it.
#[derive(Default)]
struct Shelf {
    folder: PathBuf,
    written: BTreeMap<Listen, usize>,
    duplicates: usize,
    partial: usize,
}

impl Shelf {
    /// A seed is named for its content, so the folder itself tells a duplicate, from any earlier import too.
    fn keep(&mut self, server: Listen, seed: Seed) -> Result<()> {
        let mut input = seed.messages.join(&SEPARATOR[..]);
        let is_partial = seed.is_partial || input.len() > MAX_SEED_LEN;
        input.truncate(MAX_SEED_LEN);
        let name = format!("{server}-{:016x}", twox_hash::XxHash3_64::oneshot(&input)).replace(':', "-");
        let path = self.folder.join(name);
        let cannot_write = || format!("cannot write {}; choose another -o", text::path(&path));
        if self.duplicates == 0 && self.written.is_empty() {
            fs::create_dir_all(&self.folder).with_context(cannot_write)?;
        }
        let mut file = match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                self.duplicates += 1;
                return Ok(());
            }
            file => file.with_context(cannot_write)?,
        };
        let written = file.write_all(&Form::Conversation.on_disk(&input));
        written.inspect_err(|_| _ = fs::remove_file(&path)).with_context(cannot_write)?;
        *self.written.entry(server).or_default() += 1;
        self.partial += usize::from(is_partial);
        Ok(())
    }

    fn summary(&self, frames: usize) -> String {
        let mut servers: Vec<_> = self.written.iter().collect();
        servers.sort_by_key(|&(_, &count)| std::cmp::Reverse(count));
        let (seeds, folder) = (self.written.values().sum::<usize>(), text::path(&self.folder));
        let mut summary = format!(
            "{seeds} new seeds in {folder} from {frames} packets; {} duplicates dropped",
            self.duplicates
        );
        summary.extend(
            servers.iter().take(LISTED_SERVERS).map(|(server, count)| format!("\n{count:>8} for {server}")),
        );
        if servers.len() > 1 {
            summary += &format!("\nthey are for {} different ports; --port takes only one", servers.len());
        }
        summary
    }
}

pub fn run(args: Args) -> Result<ExitCode> {
    let is_stdin = args.capture == Path::new("-");
    let name = if is_stdin { "stdin".into() } else { text::path(&args.capture) };
    let file: Box<dyn Read + Send> = match is_stdin {
        true => Box::new(io::stdin()),
        false => Box::new(File::open(&args.capture).with_context(|| format!("cannot read {name}"))?),
    };
    if is_stdin {
        // It is meant for the tcpdump that feeds us, and most flows are only written at the end.
        signals::ignore_first_interrupt()?;
    }
    let mut shelf = Shelf { folder: args.output, ..Shelf::default() };
    let progress = Progress::open_ended("flows");
    let survey = extract(file, Flows::new(args.port, MEMORY_LIMIT), |server, seed| {
        progress.advance(1);
        shelf.keep(server, seed)
    });
    drop(progress);
    let Survey { end, frames, unknown_links } = survey.with_context(|| format!("cannot import {name}"))?;
    match end {
        End::Whole => {}
        End::CutOff => warn!("{name} is cut off; using the {frames} packets before that"),
        End::Damaged(at) => warn!("{name} is damaged at byte {at}; using the {frames} packets before that"),
    }
    if let Some(link) = unknown_links.first() {
        warn!(
            "skipping packets of link type {link}; record on an Ethernet or loopback interface, or on `any`"
        );
    }
    if shelf.partial > 0 {
        let seeds = text::counted(shelf.partial, "seed lacks", "seeds lack");
        warn!("{seeds} bytes that the capture has missed or cut short, or that came after 1 MiB");
    }
    ensure!(
        shelf.duplicates > 0 || !shelf.written.is_empty(),
        "none of the {frames} packets in {name} has TCP or UDP data from a client{}",
        args.port.map_or(String::new(), |port| format!(
            " to port {port}; leave out --port to see which there are"
        )),
    );
    writeln!(io::stdout(), "{}", shelf.summary(frames))?;
    Ok(ExitCode::SUCCESS)
}
