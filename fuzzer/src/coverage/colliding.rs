//! What a run's hits would be in AFL's map, for measuring what collisions cost.

use collafl_tables::{Location, SlotMap};
use forksrv::Hit;
use twox_hash::XxHash3_64;

use super::cell;

const CELLS: usize = 1 << 16;

/// Edges that AFL's hash puts in one cell all go by the slot of the first of them to be hit.
pub struct CollidingMap {
    cells_by_slot: Vec<Option<u16>>,
    slots_by_cell: Vec<Option<u32>>,
    /// Zero between runs.
    counts: Vec<u32>,
    touched: Vec<u16>,
    pub hits: Vec<Hit>,
}

/// Stands for the random number that AFL's compiler gives a block.
fn block_id(place: Location) -> u16 {
    XxHash3_64::oneshot_with_seed(place.module.0.into(), &place.offset.to_le_bytes()) as u16
}

impl CollidingMap {
    pub fn new() -> Self {
        let (cells_by_slot, touched, hits) = Default::default();
        Self { cells_by_slot, slots_by_cell: vec![None; CELLS], counts: vec![0; CELLS], touched, hits }
    }

    pub fn fold(&mut self, hits: &[Hit], slots: &SlotMap) {
        self.fold_by(hits, |slot| {
            slots.edge(slot).map_or(0, |edge| block_id(edge.from) >> 1 ^ block_id(edge.to))
        });
    }

    fn fold_by(&mut self, hits: &[Hit], hash: impl Fn(u32) -> u16) {
        for hit in hits {
            let cell = *cell(&mut self.cells_by_slot, hit.slot, None).get_or_insert_with(|| hash(hit.slot));
            self.slots_by_cell[usize::from(cell)].get_or_insert(hit.slot);
            let count = &mut self.counts[usize::from(cell)];
            self.touched.extend((*count == 0).then_some(cell));
            *count += u32::from(hit.count);
        }
        self.hits.clear();
        for cell in self.touched.drain(..).map(usize::from) {
            let count = ((std::mem::take(&mut self.counts[cell]) - 1) % 255 + 1) as u8;
            self.hits.extend(self.slots_by_cell[cell].map(|slot| Hit { slot, count }));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn edges_in_one_cell_cannot_be_told_apart() {
        let (mut map, hit) = (CollidingMap::new(), |slot, count| Hit { slot, count });
        map.fold_by(&[hit(11, 200), hit(2, 1), hit(21, 56)], |slot| slot as u16 % 10);
        assert_eq!(map.hits, [hit(11, 1), hit(2, 1)]);
        map.fold_by(&[hit(32, 1)], |slot| slot as u16 % 10);
        assert_eq!(map.hits, [hit(2, 1)]);
    }
}
