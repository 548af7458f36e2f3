//! Reads `fuzzer_stats`, ours or AFL's.

use std::collections::BTreeMap;
use std::path::Path;

use crate::files;

/// Room for the longest command line.
const MAX_LEN: usize = 4 << 20;

/// The `key : value` lines of the file. The values are printable.
#[derive(Clone, Debug, Default)]
pub struct Figures(BTreeMap<String, String>);

impl Figures {
    /// Empty if the instance has not written any.
    pub fn read(instance: &Path) -> Self {
        Self::parse(&files::read_start(&instance.join("fuzzer_stats"), MAX_LEN).unwrap_or_default().0)
    }

    pub fn parse(bytes: &[u8]) -> Self {
        let text = String::from_utf8_lossy(bytes);
        let pairs = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split_once(':'));
        let printable = |text: &str| forksrv::printable(text.trim().as_bytes());
        Self(pairs.map(|(key, value)| (printable(key), printable(value))).collect())
    }

    pub fn all(&self) -> &BTreeMap<String, String> {
        &self.0
    }

    pub fn text(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str)
    }

    /// The bound leaves every sum of counters room to grow.
    pub fn count(&self, key: &str) -> Option<u64> {
        self.text(key)?.parse().ok().filter(|&count| count < 1 << 60)
    }

    /// A rate or a percentage.
    pub fn decimal(&self, key: &str) -> Option<f64> {
        self.text(key)?.trim_end_matches('%').parse().ok().filter(|number: &f64| number.is_finite())
    }
}
