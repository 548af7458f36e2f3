//! What `showmap`, `cmin` and `tmin` share.

use std::time::Duration;

/// Stands for `-t none`. No clock overflows on it.
const UNLIMITED: Duration = Duration::from_secs(u32::MAX as u64 / 1000);

/// The `-t` of AFL's tools: milliseconds or `none`. A `+` from a fuzzing command makes no difference.
pub fn parse_time_limit(text: &str) -> Result<Duration, &'static str> {
    if text == "none" {
        return Ok(UNLIMITED);
    }
    let millis = text.strip_suffix('+').unwrap_or(text).parse::<u32>().ok().filter(|&millis| millis > 0);
    millis.map(|millis| Duration::from_millis(millis.into())).ok_or("expected milliseconds, or none")
}
