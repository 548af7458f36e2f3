//! The runs of one self-check, and what each must give.

use std::time::Duration;

use pt_decoder::{Image, reference};

use super::routine::{self, BASE, Edges, Job};
use crate::coverage::fold;
use crate::pt::{Flaw, MIN_RING_SIZE};
use crate::{Executor, Outcome};

/// Small, so that it soon wraps and fills.
pub const RING_SIZE: usize = MIN_RING_SIZE;

/// Only a broken run takes this long, however busy the machine.
const TIME_LIMIT: Duration = Duration::from_secs(10);

const SHORT: [Job; 4] = [
    Job { turns: 1, forks: false },
    Job { turns: 300, forks: false },
    Job { turns: 10, forks: true },
    Job { turns: 7, forks: false },
];
/// A turn has two TIPs, of at least three bytes each.
const LEAST_BYTES_PER_TURN: usize = 6;
const LONG: Job = Job { turns: 4001, forks: false };
const OVERLONG: Job = Job { turns: (RING_SIZE / LEAST_BYTES_PER_TURN) as u32 + 1000, forks: false };

/// Returns the first thing that is wrong. Its trace is then the executor's last.
pub fn run(executor: &mut Executor) -> Result<(), String> {
    let Some(code) = executor.traced_code() else {
        return SHORT.into_iter().try_for_each(|job| check(executor, job, "the software tracer"));
    };
    let mut image = code.image();
    for job in SHORT {
        check(executor, job, "the PT decoder")?;
        check_reference(executor, job, &code.filter, &mut image)?;
    }

    let mut traced = 0;
    while traced <= 2 * RING_SIZE {
        check(executor, LONG, "the PT decoder")?;
        traced +=
            executor.last_trace().map_or(0, <[u8]>::len).max(LONG.turns as usize * LEAST_BYTES_PER_TURN);
    }

    execute(executor, OVERLONG)?;
    match executor.trace_stats().flaw {
        Some(Flaw::Capture(loss)) if loss.needs_room() => {}
        _ => return Err("a trace that cannot fit the ring was not reported as cut".into()),
    }
    check(executor, SHORT[1], "after a full ring, the PT decoder")
}

fn execute(executor: &mut Executor, job: Job) -> Result<(), String> {
    match executor.run(&job.input(), TIME_LIMIT).map_err(|error| error.to_string())? {
        Outcome::Exited(0) => Ok(()),
        outcome => Err(format!("the test routine ended as {outcome:?}")),
    }
}

fn check(executor: &mut Executor, job: Job, source: &str) -> Result<(), String> {
    execute(executor, job)?;
    if let Some(flaw) = executor.trace_stats().flaw {
        return Err(flaw.to_string());
    }
    let edges = executor.hits().iter().filter_map(|hit| Some((executor.slots().edge(hit.slot)?, hit.count)));
    let found = edges.map(|(edge, count)| ((BASE + edge.from.offset, BASE + edge.to.offset), count.into()));
    let expected = job.edges().into_iter().map(|(edge, count)| (edge, fold(count).into()));
    compare(source, &found.collect(), &expected.collect())
}

fn check_reference(
    executor: &mut Executor,
    job: Job,
    filter: &[std::ops::Range<u64>],
    image: &mut Image,
) -> Result<(), String> {
    let decoded = reference::decode(executor.last_trace().unwrap_or_default(), filter, image);
    if let Some(error) = decoded.first_error {
        return Err(error);
    }
    // Without filters the agent is traced too.
    let own = BASE..BASE + routine::bytes().len() as u64;
    let found = decoded.edges.iter().filter(|edge| own.contains(&edge.from) && own.contains(&edge.to));
    compare("libipt", &found.map(|edge| ((edge.from, edge.to), edge.count)).collect(), &job.edges())
}

fn compare(source: &str, found: &Edges, expected: &Edges) -> Result<(), String> {
    let differing = expected.keys().chain(found.keys()).find(|edge| found.get(edge) != expected.get(edge));
    let Some(edge @ (from, to)) = differing else { return Ok(()) };
    let [found, expected] = [found, expected].map(|edges| edges.get(edge).unwrap_or(&0));
    Err(format!("{source} counts {found} for the edge from {from:#x} to {to:#x}, and not {expected}"))
}
