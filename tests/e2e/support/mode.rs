//! The pairs of tracer and reset that need no special hardware.

use std::fmt;

use forksrv::{Reset, Tracer};

#[derive(Clone, Copy)]
pub struct Mode {
    pub tracer: Tracer,
    pub reset: Reset,
}

impl Mode {
    pub const USUAL: Self = Self { tracer: Tracer::Soft, reset: Reset::Snapshot };

    pub fn all() -> impl Iterator<Item = Self> {
        [Tracer::Soft, Tracer::PtEmulated, Tracer::None]
            .into_iter()
            .flat_map(|tracer| [Reset::Snapshot, Reset::Fork].map(|reset| Self { tracer, reset }))
    }

    pub fn has_coverage(&self) -> bool {
        self.tracer != Tracer::None
    }

    pub fn tracer_name(self) -> &'static str {
        match self.tracer {
            Tracer::Pt => "pt",
            Tracer::Soft => "soft",
            Tracer::PtEmulated => "pt-emulated",
            Tracer::None => "none",
        }
    }

    pub fn reset_name(self) -> &'static str {
        match self.reset {
            Reset::Snapshot => "snapshot",
            Reset::Fork => "fork",
        }
    }

    pub fn options(self) -> [&'static str; 4] {
        ["--tracer", self.tracer_name(), "--reset", self.reset_name()]
    }
}

impl fmt::Display for Mode {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.options().join(" "))
    }
}

/// Makes a test of each `fn(Mode)` for every mode that has coverage.
macro_rules! test_with_coverage {
    ($($check:ident),+ $(,)?) => { $(mod $check { mode_tests!($check); })+ };
}

/// Makes a test of each `fn(Mode)` for every mode.
macro_rules! test_in_every_mode {
    ($($check:ident),+ $(,)?) => {
        $(mod $check {
            mode_tests!($check);
            mode_tests!($check, none_snapshot, None, Snapshot);
            mode_tests!($check, none_fork, None, Fork);
        })+
    };
}

macro_rules! mode_tests {
    ($check:ident) => {
        mode_tests!($check, soft_snapshot, Soft, Snapshot);
        mode_tests!($check, soft_fork, Soft, Fork);
        mode_tests!($check, emulated_snapshot, PtEmulated, Snapshot);
        mode_tests!($check, emulated_fork, PtEmulated, Fork);
    };
    ($check:ident, $name:ident, $tracer:ident, $reset:ident) => {
        #[test]
        fn $name() {
            super::$check(super::Mode { tracer: forksrv::Tracer::$tracer, reset: forksrv::Reset::$reset });
        }
    };
}
