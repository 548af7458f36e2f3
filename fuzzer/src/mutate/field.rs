//! Binary numbers inside an input.

/// Values at which comparisons and sizes tend to go wrong. The first 9 fit a byte, the first 19 two.
#[rustfmt::skip]
const BOUNDARIES: [i32; 27] = [
    -128, -1, 0, 1, 16, 32, 64, 100, 127,
    -32768, -129, 128, 255, 256, 512, 1000, 1024, 4096, 32767,
    i32::MIN, -100_663_046, -32769, 32768, 65535, 65536, 100_663_045, i32::MAX,
];
/// The greatest step up or down.
pub const MAX_STEP: usize = 35;

/// How a number is stored.
#[derive(Clone, Copy)]
pub struct Field {
    /// From 1 to 8 bytes.
    pub width: usize,
    pub big_endian: bool,
}

impl Field {
    pub fn boundaries(self) -> &'static [i32] {
        match self.width {
            1 => &BOUNDARIES[..9],
            2 => &BOUNDARIES[..19],
            _ => &BOUNDARIES,
        }
    }

    fn shift(self, index: usize) -> usize {
        8 * if self.big_endian { self.width - 1 - index } else { index }
    }

    /// The number that `bytes` start with.
    pub fn read(self, bytes: &[u8]) -> u64 {
        (0..self.width).map(|index| u64::from(bytes[index]) << self.shift(index)).sum()
    }

    pub fn write(self, bytes: &mut [u8], value: u64) {
        (0..self.width).for_each(|index| bytes[index] = (value >> self.shift(index)) as u8);
    }
}
