//! How long a run may take.

use std::str::FromStr;
use std::time::Duration;

const DEFAULT_CEILING: Duration = Duration::from_secs(1);
const STEP_MILLIS: u128 = 20;
const LEAST_MILLIS: u32 = 5;

/// The user's `-t`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum TimeLimit {
    /// A multiple of the seeds' mean.
    #[default]
    Auto,
    /// `MS`.
    Fixed(Duration),
    /// `MS+`: a little above the slowest seed.
    AtMost(Duration),
}

impl TimeLimit {
    /// The limit for the seeds.
    pub fn ceiling(self) -> Duration {
        match self {
            Self::Auto => DEFAULT_CEILING,
            Self::Fixed(limit) | Self::AtMost(limit) => limit,
        }
    }

    /// The limit for mutants of seeds that took `times`.
    pub fn settle(self, times: &[Duration]) -> Duration {
        let Some(slowest) = times.iter().max() else { return self.ceiling() };
        let mean = times.iter().sum::<Duration>() / times.len() as u32;
        let factor = match (self, mean.as_millis()) {
            (Self::Fixed(limit), _) => return limit,
            (Self::AtMost(_), _) => 1,
            (Self::Auto, 0..=10) => 5,
            (Self::Auto, 11..=50) => 3,
            (Self::Auto, _) => 2,
        };
        let wanted = (mean * factor).max(*slowest * 6 / 5).as_millis();
        Duration::from_millis((wanted + 1).next_multiple_of(STEP_MILLIS) as u64).min(self.ceiling())
    }
}

impl FromStr for TimeLimit {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.strip_suffix('+');
        let millis = digits.unwrap_or(text).parse::<u32>().ok().filter(|&millis| millis >= LEAST_MILLIS);
        let millis =
            millis.ok_or(format!("expected at least {LEAST_MILLIS} milliseconds, as 50 or 1000+"))?;
        let limit = Duration::from_millis(millis.into());
        Ok(if digits.is_some() { Self::AtMost(limit) } else { Self::Fixed(limit) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_limit_follows_the_seeds() {
        let settle = |limit: TimeLimit, micros: &[u64]| {
            limit.settle(&micros.iter().map(|&us| Duration::from_micros(us)).collect::<Vec<_>>()).as_millis()
        };
        assert_eq!(settle(TimeLimit::Auto, &[30, 50]), 20);
        assert_eq!(settle(TimeLimit::Auto, &[30_000]), 100);
        assert_eq!(settle(TimeLimit::Auto, &[900_000]), 1000);
        assert_eq!(settle("7".parse().unwrap(), &[30]), 7);
        assert_eq!(settle("5000+".parse().unwrap(), &[30, 1_990_000]), 2400);
        assert_eq!(settle("2100+".parse().unwrap(), &[1_990_000]), 2100);
        assert!(["", "+", "4", "-9", "9++"].iter().all(|text| text.parse::<TimeLimit>().is_err()));
    }
}
