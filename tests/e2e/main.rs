//! End-to-end tests: the real `ptfuzz` and the real executor on the programs in `targets/`.
//!
//! Most run once for each tracer and reset, so `cargo test --test e2e soft_snapshot` picks one pair.
//! Tests with `native` or `reference` in their names check the samples and the oracles themselves.

#[macro_use]
mod support;

mod afl;
mod awkward;
mod bad_input;
mod batches;
mod bench_set;
mod campaign;
mod comparison_log;
mod conversations;
mod corpus_tools;
mod coverage_report;
mod crash_reports;
mod crashes;
mod daemons;
mod edges;
mod endings;
mod fleet;
mod freshness;
mod heap_checking;
mod helpers;
mod native_daemons;
mod observer;
mod ordinary_user;
mod places;
mod pt;
mod random_programs;
mod recipes;
mod runtimes;
mod sandbox;
mod screen;
mod search;
mod solving;
mod status;
mod steadiness;
mod surroundings;
mod survival;
mod transparency;
mod triage;
mod unruly;
mod workers;
