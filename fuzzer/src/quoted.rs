//! Bytes between double quotes, on lines that people edit: what dictionaries and conversations share.

const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// The lines that are neither blank nor a comment, trimmed, each with its number.
pub fn lines(content: &[u8]) -> impl Iterator<Item = (&[u8], usize)> {
    let lines = content.strip_prefix(BYTE_ORDER_MARK).unwrap_or(content).split(|&byte| byte == b'\n');
    let lines = lines.flat_map(|line| line.trim_ascii_end().split(|&byte| byte == b'\r'));
    lines.map(trim).zip(1..).filter(|(line, _)| !line.is_empty() && !line.starts_with(b"#"))
}

/// Text from a web page may be padded with no-break spaces.
pub fn trim(text: &[u8]) -> &[u8] {
    str::from_utf8(text).map_or(text.trim_ascii(), |text| text.trim().as_bytes())
}

/// The bytes that the text between two quotes stands for.
pub fn unescape(value: &[u8]) -> Result<Vec<u8>, &'static str> {
    const FAULT: &str = r#"a backslash must start \\, \", \n, \r, \t or \xNN"#;
    let (mut text, mut bytes) = (value.iter().copied(), Vec::new());
    while let Some(byte) = text.next() {
        bytes.push(match if byte == b'\\' { Some(text.next().ok_or(FAULT)?) } else { None } {
            None => byte,
            Some(plain @ (b'\\' | b'"')) => plain,
            Some(b'n') => b'\n',
            Some(b'r') => b'\r',
            Some(b't') => b'\t',
            Some(b'x') => {
                let mut digit = || text.next().and_then(|digit| char::from(digit).to_digit(16)).ok_or(FAULT);
                (digit()? << 4 | digit()?) as u8
            }
            Some(_) => return Err(FAULT),
        });
    }
    Ok(bytes)
}

/// Adds `bytes` to `text`, between quotes and in printable ASCII.
pub fn push_quoted(text: &mut Vec<u8>, bytes: &[u8]) {
    text.push(b'"');
    for &byte in bytes {
        if byte == b'\'' { text.push(byte) } else { text.extend(byte.escape_ascii()) }
    }
    text.push(b'"');
}
