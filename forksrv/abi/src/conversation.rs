//! A daemon's input: messages with a separator between each two.
//!
//! Any bytes are a conversation, so code that edits, trims or compares inputs needs to know nothing of messages.

/// Eight bytes that no protocol is likely to hold. The first is rare in text and in binary data alike.
pub const SEPARATOR: [u8; 8] = *b"\xf7\x1eNEXT\x1e\x9b";

/// The port that the client talks from.
pub const CLIENT_PORT: u16 = 40404;

/// The first message, and what follows its separator if it has one.
pub fn split_first(input: &[u8]) -> (&[u8], Option<&[u8]>) {
    let mut from = 0;
    while let Some(found) = input[from..].iter().position(|&byte| byte == SEPARATOR[0]) {
        let (message, rest) = input.split_at(from + found);
        if let Some(rest) = rest.strip_prefix(&SEPARATOR) {
            return (message, Some(rest));
        }
        from += found + 1;
    }
    (input, None)
}

/// Every message. There is always one, and any may be empty.
pub fn messages(input: &[u8]) -> impl Iterator<Item = &[u8]> {
    let mut left = Some(input);
    core::iter::from_fn(move || {
        let message;
        (message, left) = split_first(left?);
        Some(message)
    })
}

#[cfg(test)]
mod tests {
    extern crate std;
    use std::vec::Vec;

    use super::*;

    #[test]
    fn joined_messages_come_apart_again() {
        let parts: [&[u8]; 5] = [b"", b"one", &SEPARATOR[..7], b"", &SEPARATOR[1..]];
        for count in 1..=parts.len() {
            assert_eq!(messages(&parts[..count].join(&SEPARATOR[..])).collect::<Vec<_>>(), parts[..count]);
        }
    }
}
