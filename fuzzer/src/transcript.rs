//! The text in which a conversation is kept on disk. See `docs/conversations.md`.

use std::borrow::Cow;

use forksrv::conversation::{SEPARATOR, messages, split_first};

use crate::quoted;

const HEADER: &str = "ptfuzz conversation";
/// Comments may come before the header, within this many bytes.
pub const HEADER_REACH: usize = 4096;

/// A line's number, and what is wrong with it.
pub type Fault = (usize, &'static str);

fn is_header(line: &[u8]) -> bool {
    line.eq_ignore_ascii_case(HEADER.as_bytes())
}

/// Whether a file that starts with these bytes is meant as a transcript. Any other is one message.
pub fn is_transcript(start: &[u8]) -> bool {
    // One that was saved as UTF-16 must be refused, not sent as it is.
    let visible = start.iter().take(HEADER_REACH).filter(|byte| byte.is_ascii() && **byte != 0);
    quoted::lines(&visible.copied().collect::<Vec<_>>()).next().is_some_and(|(line, _)| is_header(line))
}

/// The conversation in a transcript.
pub fn parse(text: &[u8]) -> Result<Vec<u8>, Fault> {
    let mut lines = quoted::lines(text);
    if let Some((_, number)) = lines.next().filter(|(line, _)| !is_header(line)) {
        return Err((number, "the header has stray bytes in it; save the file as UTF-8"));
    }
    let mut input = Vec::new();
    for (index, (line, number)) in lines.enumerate() {
        input.extend(if index == 0 { &[][..] } else { &SEPARATOR });
        input.extend(parse_message(line).map_err(|fault| (number, fault))?);
    }
    Ok(input)
}

fn parse_message(line: &[u8]) -> Result<Vec<u8>, &'static str> {
    let text = line.strip_prefix(b"\"").ok_or("expected a message between straight double quotes")?;
    let mut is_escaped = false;
    let is_closing = |&byte: &u8| {
        let is_plain = !is_escaped;
        is_escaped = is_plain && byte == b'\\';
        is_plain && byte == b'"'
    };
    let end =
        text.iter().position(is_closing).ok_or(r"the closing quote is missing; write a line break as \n")?;
    match quoted::trim(&text[end + 1..]) {
        [] | [b'#', ..] => quoted::unescape(&text[..end]),
        _ => Err(r#"only a comment may follow the closing quote; write a quote within a message as \""#),
    }
}

/// What a file must hold to be read as the conversation `input`.
pub fn render(input: &[u8]) -> Cow<'_, [u8]> {
    if split_first(input).1.is_none() && !is_transcript(input) {
        return input.into();
    }
    let mut text = format!("{HEADER}\n").into_bytes();
    for message in messages(input) {
        quoted::push_quoted(&mut text, message);
        text.push(b'\n');
    }
    text.into()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::dice::Dice;

    #[test]
    fn any_conversation_comes_back_however_its_file_was_saved() {
        let mut dice = Dice::new(1);
        for _ in 0..500 {
            let byte =
                |dice: &mut Dice| if dice.one_in(2) { dice.pick(b"\"\\#' \n\rx") } else { dice.byte() };
            let parts: Vec<Vec<u8>> = (0..dice.between(2, 5))
                .map(|_| (0..dice.below(9)).map(|_| byte(&mut dice)).collect())
                .collect();
            let input = parts.join(&SEPARATOR[..]);
            let text = String::from_utf8(render(&input).into()).unwrap();
            assert_eq!(text.lines().count(), 1 + parts.len());
            let ending = dice.pick(&["\n", "\r\n", "\r", " \t\n\n  ", "\u{a0}\n# \"é\"\n"]);
            let edited = text.replace("\"\n", dice.pick(&["\"\n", "\" # \"why\"\n"])).replace('\n', ending);
            let saved = format!("{}{edited}", dice.pick(&["", "\u{feff}", "# title\n\n "]));
            assert!(is_transcript(saved.as_bytes()), "{saved}");
            assert_eq!(parse(saved.as_bytes()), Ok(input), "{saved}");
        }
    }

    #[test]
    fn one_message_is_a_plain_file_unless_it_looks_like_a_transcript() {
        assert_eq!(*render(b"\"a\"\n\xff"), *b"\"a\"\n\xff");
        let lookalike = b"ptfuzz conversation\n\"a\"\n";
        assert_eq!(parse(&render(lookalike)).unwrap(), lookalike);
    }

    #[test]
    fn a_bad_line_is_named() {
        for bad in ["plain", "\"open", r#""open\""#, r#""a"b""#, r#""\q""#, r#""\x4""#, "“a”"] {
            let text = format!("{HEADER}\r\n\r\n\"good\"\r\n{bad}\r\n");
            assert_eq!(parse(text.as_bytes()).unwrap_err().0, 4, "{bad}");
        }
        let wide: Vec<u8> =
            format!("\u{feff}{HEADER}\n\"a\"").encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!(is_transcript(&wide) && parse(&wide).unwrap_err().1.contains("UTF-8"));
    }
}
