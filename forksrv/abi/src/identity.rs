//! The user and group ids that a target believes it has.
