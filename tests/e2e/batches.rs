//! A batch may skip telling the fuzzer about a run, but never about one that matters.

use std::collections::HashSet;

use forksrv::{BUCKETS, Config, Executor, Outcome, Target, Tracer};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::support::run::AMPLE_TIME;
use crate::support::sample::sample;

#[test]
fn every_new_bucket_and_every_crash_ends_a_batch() {
    let mut rng = SmallRng::seed_from_u64(1);
    for (program, alphabet) in [("xmllint".into(), &b"<<a>/&;=! "[..]), (sample("magic"), b"AFLx")] {
        let name = program.display().to_string();
        let mut random_input =
            |_| (0..rng.random_range(0..8)).map(|_| alphabet[rng.random_range(0..alphabet.len())]).collect();
        let inputs: Vec<Vec<u8>> = (0..3000).map(&mut random_input).collect();
        let target = Target { program: program.into(), args: vec!["@@".into()], ..Target::default() };
        let config = Config { target, tracer: Some(Tracer::Soft), ..Config::default() };

        let mut executor = Executor::start(&config).unwrap();
        let (mut seen, mut important) = (HashSet::new(), Vec::new());
        for (index, input) in inputs.iter().enumerate() {
            let outcome = executor.run(input, AMPLE_TIME).unwrap();
            let mut hits = executor.hits().to_vec();
            hits.sort_unstable();
            let before = seen.len();
            if matches!(outcome, Outcome::Exited(_)) {
                seen.extend(hits.iter().map(|hit| (hit.slot, BUCKETS[usize::from(hit.count)])));
            }
            if seen.len() > before || !matches!(outcome, Outcome::Exited(_)) {
                important.push((index, outcome, hits));
            }
        }

        let (mut reported, mut done) = (Vec::new(), 0);
        while done < inputs.len() {
            let (runs, outcome) = executor.run_batch(&inputs[done..], AMPLE_TIME).unwrap();
            done += runs;
            let mut hits = executor.hits().to_vec();
            hits.sort_unstable();
            reported.push((done - 1, outcome, hits));
        }
        assert!(important.len() > 5 && important.iter().all(|run| reported.contains(run)), "{name}");
        assert!(
            reported.len() < inputs.len() || !is_x86_feature_detected!("avx2"),
            "{name}: nothing was batched"
        );
    }
}
