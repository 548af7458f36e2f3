//! What havoc has learnt about this target: which edits work, and how many at once.

use super::bandit::Bandit;
use super::havoc::EDITS;
use super::text::is_text;
use crate::dice::Dice;

/// The first odds of 1, 2, 4 … 64 edits. Many edits to a short input leave nothing of what made it worth keeping.
const SHORT_HEIGHTS: [u8; 7] = [32, 28, 20, 8, 3, 1, 1];
const LONG_HEIGHTS: [u8; 7] = [16, 18, 18, 14, 8, 3, 1];
const LONG: usize = 256;
/// Mutants between two updates of the odds.
const RETUNE_PERIOD: u32 = 8192;

/// How one mutant was made.
#[derive(Clone, Copy)]
pub struct Recipe {
    height: u8,
    /// A bit for each row of [`EDITS`] that was used.
    rows: u64,
}

impl Recipe {
    pub fn edits(self) -> usize {
        1 << self.height
    }
}

/// The odds for one kind of input.
pub struct Tactics {
    edits: Bandit,
    heights: Bandit,
    mutants: u32,
}

impl Tactics {
    fn new(is_text: bool, is_long: bool) -> Self {
        Self {
            edits: Bandit::new(EDITS.map(|(_, binary, text)| if is_text { text } else { binary })),
            heights: Bandit::new(if is_long { LONG_HEIGHTS } else { SHORT_HEIGHTS }),
            mutants: 0,
        }
    }

    /// Starts a mutant.
    pub(super) fn plan(&mut self, dice: &mut Dice) -> Recipe {
        self.mutants += 1;
        if self.mutants == RETUNE_PERIOD {
            self.mutants = 0;
            [&mut self.edits, &mut self.heights].into_iter().for_each(Bandit::retune);
        }
        let height = self.heights.draw(dice);
        self.heights.count_try(height, Bandit::WHOLE);
        Recipe { height: height as u8, rows: 0 }
    }

    /// A row of [`EDITS`].
    pub(super) fn draw_edit(&self, dice: &mut Dice) -> usize {
        self.edits.draw(dice)
    }

    pub(super) fn count_edit(&mut self, recipe: &mut Recipe, row: usize) {
        if recipe.rows & 1 << row == 0 {
            recipe.rows |= 1 << row;
            self.edits.count_try(row, Bandit::WHOLE >> recipe.height);
        }
    }

    pub fn reward(&mut self, recipe: Recipe, worth: f32) {
        self.heights.reward(recipe.height.into(), worth);
        for row in (0..EDITS.len()).filter(|row| recipe.rows & 1 << row != 0) {
            self.edits.reward(row, worth / recipe.edits() as f32);
        }
    }
}

/// Tactics for binary and for text inputs, short and long.
pub struct Playbook([[Tactics; 2]; 2]);

impl Default for Playbook {
    fn default() -> Self {
        Self([false, true].map(|is_text| [false, true].map(|is_long| Tactics::new(is_text, is_long))))
    }
}

impl Playbook {
    pub fn for_input(&mut self, input: &[u8]) -> &mut Tactics {
        &mut self.0[usize::from(is_text(input))][usize::from(input.len() >= LONG)]
    }
}
