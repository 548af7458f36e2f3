//! Programs that a run executes. Each has other code at the same addresses, and so an *image* of its own: a
//! code cache, lookup tables and counters. Only the software tracer follows them.

use std::mem::swap;

use ptfuzz_abi::layout::{IMAGES, MAIN_IMAGE};
use soft_tracer::Translator;

use super::bitmap::Bitmap;
use super::code::Regions;
use super::comparisons::ComparisonLog;
use super::maps::{Mapping, executable_mappings};
use super::soft::Counting;
use super::{Attachment, Coverage};
use crate::Error;

/// The parts of [`Coverage`] that belong to one image.
pub struct Helper {
    /// Its code straight after `execve`, by which it is recognised in later runs.
    layout: Vec<Mapping>,
    /// Whether the current run has executed it.
    running: bool,
    regions: Regions,
    bitmap: Bitmap,
    translator: Option<Translator>,
    counting: Option<Counting>,
    comparing: Option<ComparisonLog>,
}

impl Coverage {
    /// Picks the image for `target`, a process that has just called `execve`. `None` if it goes untraced.
    pub fn adopt(&mut self, mut target: Attachment) -> Result<Option<u32>, Error> {
        if self.counting.is_none() && self.comparing.is_none() {
            if self.decoding.is_some() && !std::mem::replace(&mut self.has_warned_of_helpers, true) {
                tracing::warn!(
                    "the target executes a program, which PT does not follow; --tracer soft covers it"
                );
            }
            return Ok(None);
        }
        let layout = executable_mappings(target.process);
        if let Some(index) = self.helpers.iter().position(|helper| helper.layout == layout) {
            self.helpers[index].running = true;
            return Ok(Some(index as u32 + 1));
        }
        let has_room = self.helpers.len() + 1 < IMAGES as usize;
        let idle = self.helpers.iter().rposition(|helper| !helper.running);
        let Some(index) = has_room.then_some(self.helpers.len()).or(idle) else { return Ok(None) };

        target.image = index as u32 + 1;
        let ranges: Vec<_> = layout.iter().map(|mapping| mapping.range.clone()).collect();
        let helper = Helper {
            layout,
            running: true,
            regions: Regions::default(),
            bitmap: Bitmap::default(),
            translator: None,
            counting: None,
            comparing: None,
        };
        self.helpers.splice(index..self.helpers.len().min(index + 1), [helper]);
        let mapped = self.in_image(target.image, |coverage| {
            coverage.code.set_asking(Some(target.process));
            // The kernel has mapped these, so no agent announces them. Any file number will do.
            for range in ranges {
                coverage.code.note_mapped(range, 1, 0);
            }
            coverage.map_image(&target)
        });
        Ok(mapped.transpose()?.map(|()| target.image))
    }

    /// Does `work` with the parts of `image` in place of the main program's. `None` if there is no such image.
    pub(super) fn in_image<T>(&mut self, image: u32, work: impl FnOnce(&mut Self) -> T) -> Option<T> {
        if image == MAIN_IMAGE {
            return Some(work(self));
        }
        let index = image as usize - 1;
        self.helpers.get(index)?;
        let exchange = |coverage: &mut Self| {
            let helper = &mut coverage.helpers[index];
            coverage.code.exchange_regions(&mut helper.regions);
            swap(&mut coverage.bitmap, &mut helper.bitmap);
            swap(&mut coverage.translator, &mut helper.translator);
            swap(&mut coverage.counting, &mut helper.counting);
            swap(&mut coverage.comparing, &mut helper.comparing);
        };
        exchange(self);
        let result = work(self);
        exchange(self);
        Some(result)
    }

    /// Adds the hits of the programs that the run has executed.
    pub(super) fn add_helpers_hits(&mut self) {
        for index in 0..self.helpers.len() {
            if std::mem::take(&mut self.helpers[index].running) {
                self.in_image(index as u32 + 1, |coverage| coverage.read_counters(1));
                self.bitmap.hits.extend(&self.helpers[index].bitmap.hits);
                self.bitmap.merge_hits();
            }
        }
    }
}
