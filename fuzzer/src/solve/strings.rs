//! Operands in memory. The log does not say what the callee is, so each edit is a guess at that: a comparison of
//! whole strings, of a prefix or a part, or of so many bytes.

use super::haystack::{Edit, Haystack, MAX_PLACES};

/// An operand counts as found where this many of its bytes are, or all if it is shorter.
const ENOUGH: usize = 4;
/// A longer string is more likely a message than a keyword.
pub const MAX_TOKEN_LEN: usize = 32;

fn c_string(bytes: &[u8]) -> &[u8] {
    &bytes[..memchr::memchr(0, bytes).unwrap_or(bytes.len())]
}

/// The first `length` bytes, if that can be a length.
fn counted(bytes: &[u8], length: u64) -> Option<&[u8]> {
    bytes.get(..usize::try_from(length).ok()?).filter(|bytes| !bytes.is_empty())
}

/// As much of an operand as any callee would look at.
pub fn meaningful(bytes: &[u8], length: u64) -> &[u8] {
    let string = c_string(bytes);
    counted(bytes, length).filter(|counted| counted.len() > string.len()).unwrap_or(string)
}

/// How many bytes a callee may have found equal, if it may have found all equal that it looks at.
pub fn agreed_len(left: &[u8], right: &[u8], length: u64) -> Option<usize> {
    let common = left.iter().zip(right).take_while(|(a, b)| a.eq_ignore_ascii_case(b)).count();
    if common == 0 {
        return None;
    }
    let lens = [counted(left, length).map_or(0, <[u8]>::len), c_string(left).len(), c_string(right).len()];
    lens.into_iter().find(|len| (1..=common).contains(len))
}

/// The edits that may turn `have` into `want`. `twin` is `have` in the run of the haystack's twin.
pub fn edits(haystack: &Haystack, have: &[u8], twin: &[u8], want: &[u8], length: u64) -> Vec<Edit> {
    let (have_string, want_string) = (c_string(have), c_string(want));
    // The operand may be a copy that ends early, or run past the input's end, or be the start of a longer field.
    let lens = [ENOUGH, counted(have, length).map_or(0, <[u8]>::len), have_string.len()];
    let lens = lens.into_iter().filter(|len| (1..=ENOUGH.min(have.len()).min(twin.len())).contains(len));
    let mut starts: Vec<usize> = lens
        .map(|len| {
            haystack.find(&have[..len], &twin[..len]).map(|range| range.start).take(4 * MAX_PLACES).collect()
        })
        .find(|starts: &Vec<usize>| !starts.is_empty())
        .unwrap_or_default();
    starts.sort_by_cached_key(|&at| std::cmp::Reverse(haystack.matching_len(at, have)));
    starts.truncate(MAX_PLACES / 2);

    let mut edits = Vec::new();
    for at in starts {
        let matched = haystack.matching_len(at, have);
        if !want_string.is_empty() {
            if (1..=matched).contains(&have_string.len()) && have_string.len() < have.len() {
                edits.push(Edit { range: at..at + have_string.len(), bytes: want_string.into() });
            }
            edits.push(Edit::overwrite(at, want_string.into()));
        }
        edits.extend(counted(want, length).map(|bytes| Edit::overwrite(at, bytes.into())));
        if !want_string.is_empty() {
            edits.push(Edit::overwrite(at, [want_string, &[0]].concat()));
        }
    }
    edits.dedup();
    edits.retain(|edit| haystack.input.get(edit.range.clone()) != Some(&edit.bytes));
    edits
}
