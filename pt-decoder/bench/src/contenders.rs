//! The three decoders behind one interface: a trace in, an AFL-style map of byte counters updated.

use std::hint::black_box;

use iptr_decoder::DecodeOptions;
use iptr_edge_analyzer::control_flow_handler::fuzz_bitmap::FuzzBitmapControlFlowHandler;
use iptr_edge_analyzer::{EdgeAnalyzer, ReadMemory};
use pt_decoder::{Decoder, Image};
use ptcov::{PtCoverageDecoderBuilder, PtImage};

use crate::case::Case;

const MAP_SIZE: usize = 1 << 16;

pub const NAMES: [&str; 3] = ["pt-decoder", "ptcov", "iptr"];

/// Decodes one trace, keeping what it learns for the next.
pub type Contender<'a> = Box<dyn FnMut(&[u8]) -> Result<(), String> + 'a>;

/// One case's code in each decoder's form, so that making a decoder copies none of it.
pub struct Setup<'a> {
    case: &'a Case,
    image: Image,
    ptcov_images: Vec<PtImage<'a>>,
    map: Vec<u8>,
}

impl<'a> Setup<'a> {
    pub fn new(case: &'a Case) -> Self {
        let ptcov_images =
            case.segments.iter().map(|(address, bytes)| PtImage::new(bytes, *address)).collect();
        Self { case, image: case.image(), ptcov_images, map: vec![0; MAP_SIZE] }
    }

    /// A new decoder of the kind `NAMES[index]`.
    pub fn contender(&mut self, index: usize) -> Contender<'_> {
        let map = &mut self.map[..MAP_SIZE];
        match index {
            0 => {
                let mut decoder = Decoder::new(&self.case.filter);
                let image = &mut self.image;
                Box::new(move |trace| {
                    let summary = decoder.decode(trace, image);
                    for (edge, count) in decoder.hits() {
                        let counter = &mut map[edge as usize % MAP_SIZE];
                        *counter = counter.wrapping_add(count as u8);
                    }
                    black_box(&map);
                    summary.first_error.map_or(Ok(()), |error| Err(error.to_string()))
                })
            }
            1 => {
                let mut decoder = PtCoverageDecoderBuilder::new().images(&self.ptcov_images).build();
                Box::new(move |trace| {
                    decoder.coverage(trace, black_box(map)).map_err(|error| format!("{error:?}"))
                })
            }
            _ => {
                let handler = FuzzBitmapControlFlowHandler::new(map, None);
                let mut analyzer = EdgeAnalyzer::new(handler, Segments(&self.case.segments));
                Box::new(move |trace| {
                    iptr_decoder::decode(trace, DecodeOptions::default(), black_box(&mut analyzer))
                        .map_err(|error| format!("{error:?}"))
                })
            }
        }
    }
}

struct Segments<'a>(&'a [(u64, Vec<u8>)]);

impl ReadMemory for Segments<'_> {
    type Error = std::io::Error;

    fn at_decode_begin(&mut self) -> std::io::Result<()> {
        Ok(())
    }

    fn read_memory<T>(
        &mut self,
        address: u64,
        size: usize,
        use_bytes: impl FnOnce(&[u8]) -> T,
    ) -> std::io::Result<T> {
        let rest = self.0.iter().find_map(|(start, bytes)| {
            bytes.get(address.checked_sub(*start)? as usize..).filter(|rest| !rest.is_empty())
        });
        let rest = rest.ok_or_else(|| std::io::Error::other(format!("no code at {address:#x}")))?;
        Ok(use_bytes(&rest[..size.min(rest.len())]))
    }
}
