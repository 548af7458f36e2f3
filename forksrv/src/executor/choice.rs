//! Which tracer runs.

use crate::pt::{Setup, Support};
use crate::self_check::{Checked, SelfCheck};
use crate::{Config, Error, Tracer};

/// The tracer, a few words on why, and how it captures if it is PT.
pub type Choice = (Tracer, String, Setup);

/// Takes PT only after it has passed the self-check on `config`'s core. The kinds of core in a hybrid CPU
/// differ, so each executor checks its own.
pub fn choose_tracer(config: &Config) -> Result<Choice, Error> {
    if let Some(tracer) = config.tracer.filter(|&tracer| tracer != Tracer::Pt) {
        return Ok((tracer, "as asked".into(), config.pt));
    }
    let prepared = Support::probe().map_err(Error::from).and_then(|_| SelfCheck::new(config));
    match prepared {
        Ok(check) => settle(config.tracer, check.pt(Tracer::Pt)),
        Err(error) if config.tracer.is_some() => Err(error),
        Err(Error::NoPt(unavailable)) => Ok((Tracer::Soft, unavailable.summary(), config.pt)),
        Err(error) => Ok((Tracer::Soft, error.to_string(), config.pt)),
    }
}

/// `wanted` is PT or nothing.
pub fn settle(wanted: Option<Tracer>, checked: Checked) -> Result<Choice, Error> {
    let why = checked.summary().replace('\n', " ");
    match (checked.working, wanted) {
        (Some(setup), _) => Ok((Tracer::Pt, why, setup)),
        (None, None) => Ok((Tracer::Soft, why + "; see `ptfuzz doctor`", Setup::default())),
        (None, Some(_)) => Err(Error::SelfCheck(why)),
    }
}
