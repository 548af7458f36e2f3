//! Turns untrusted bytes and plain numbers into text for people.

use std::time::Duration;

pub use forksrv::printable_path as path;

/// Lines of text that cannot steer a terminal.
pub fn printable(bytes: &[u8]) -> String {
    bytes.split(|&byte| byte == b'\n').map(forksrv::printable).collect::<Vec<_>>().join("\n")
}

/// `SIGSEGV` for 11. Zero is a crash without a signal.
pub fn signal(number: i32) -> String {
    match nix::sys::signal::Signal::try_from(number) {
        _ if number == 0 => "a fatal exit".into(),
        Ok(signal) => signal.as_str().to_owned(),
        Err(_) => format!("signal {number}"),
    }
}

/// `1,234,567`.
pub fn grouped(number: u64) -> String {
    match number / 1000 {
        0 => number.to_string(),
        thousands => format!("{},{:03}", grouped(thousands), number % 1000),
    }
}

/// Three digits and a suffix, as `31.4M`.
pub fn rough(mut number: f64) -> String {
    let mut suffix = "";
    for next in ["k", "M", "G", "T"] {
        if number >= 999.5 {
            (number, suffix) = (number / 1000.0, next);
        }
    }
    let decimals =
        if suffix.is_empty() { 0 } else { usize::from(number < 99.95) + usize::from(number < 9.995) };
    format!("{number:.decimals$}{suffix}")
}

/// `1 crash`, `2 crashes`.
pub fn counted(number: usize, one: &str, many: &str) -> String {
    format!("{} {}", grouped(number as u64), if number == 1 { one } else { many })
}

/// `1:02:03`.
pub fn clock(time: Duration) -> String {
    let seconds = time.as_secs();
    format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
}

/// A length of time in one unit, as `45s`, `12m`, `3h` or `9d`.
pub fn span(time: Duration) -> String {
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|unit| time.as_secs() >= 2 * unit.0).unwrap_or((1, 's'));
    format!("{}{unit}", time.as_secs() / length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_stay_short() {
        assert_eq!([0, 999, 1000, 12_003_004].map(grouped), ["0", "999", "1,000", "12,003,004"]);
        let numbers = [7.0, 999.0, 1234.0, 99_960.0, 999_900.0, 31.4e9];
        assert_eq!(numbers.map(rough), ["7", "999", "1.23k", "100k", "1.00M", "31.4G"]);
        assert_eq!([119, 120, 7200, 200_000].map(Duration::from_secs).map(span), ["119s", "2m", "2h", "2d"]);
    }
}
