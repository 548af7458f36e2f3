//! The log of compared operands. It takes the place of the [`COUNTERS`] in a target that logs comparisons.
//!
//! Each record starts with the 32-bit number of its site, which tells its kind. All numbers are little-endian.

use crate::layout::COUNTERS;

/// Where the 32-bit count of bytes lies that records have claimed. It may exceed [`RECORDS_LEN`].
pub const USED: usize = 0;
/// Where each site's 32-bit count of the records lies that it may still make in this run.
pub const ALLOWANCES: usize = 64;
/// Sites after this many log nothing.
pub const MAX_SITES: usize = 1 << 20;
/// Where the records start.
pub const RECORDS: usize = ALLOWANCES + 4 * MAX_SITES;
/// The room for them. Once half is used, each site makes only one more.
pub const RECORDS_LEN: usize = 8 << 20;

const _: () = assert!(RECORDS + RECORDS_LEN <= COUNTERS.len);

/// The size of a record of two integers, which lie at 8 and 16.
pub const INTEGERS_LEN: usize = 24;

/// The most bytes that are logged behind a pointer.
pub const MAX_OPERAND_LEN: usize = 64;
/// The size of the copy of an operand in memory: its 32-bit start and end within the aligned qwords that follow.
pub const COPY_LEN: usize = 8 + MAX_OPERAND_LEN + 8;
/// Where the two copies lie in a record of memory. What may be their length lies at 8.
pub const COPIES: usize = 16;
/// The size of a record of memory.
pub const MEMORY_LEN: usize = COPIES + 2 * COPY_LEN;
