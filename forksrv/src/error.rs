//! Why a target cannot be run.

/// Each message names the cause and the way out.
#[derive(Debug, thiserror::Error)]
pub enum Error {}
