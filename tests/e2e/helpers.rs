//! Coverage of programs that a run executes.

use forksrv::{Outcome, Tracer};

use crate::support::command::Campaign;
use crate::support::coverage::{Edges, last_run};
use crate::support::mode::Mode;
use crate::support::run::{AMPLE_TIME, Subject};
use crate::support::sample::sample;

test_in_every_mode!(an_executed_program_is_followed);

fn an_executed_program_is_followed(mode: Mode) {
    let mut executor = Subject::new(sample("delegate"), &["@@"]).env("HELPER", sample("magic")).start(mode);
    let mut helper_edges = |input: &str, outcome| -> Edges {
        assert_eq!(executor.run(input.as_bytes(), AMPLE_TIME).unwrap(), outcome, "{input}");
        last_run(&executor).into_iter().filter(|(((module, _), _), _)| module == "magic").collect()
    };
    let once = helper_edges("x", Outcome::Exited(0));
    let twice = helper_edges("y", Outcome::Exited(0));
    let deeper = helper_edges("AF", Outcome::Exited(0));
    helper_edges("AFL", Outcome::Crashed(nix::libc::SIGABRT));
    assert_eq!(helper_edges("x", Outcome::Exited(0)), once);

    assert_eq!(once.is_empty(), mode.tracer != Tracer::Soft);
    assert_eq!(twice, once.iter().map(|(edge, count)| (edge.clone(), 2 * count)).collect());
    assert!(once.is_empty() || deeper.keys().any(|edge| !once.contains_key(edge)));
}

#[test]
fn a_wrapper_that_becomes_the_program_is_part_of_its_start() {
    let campaign = Campaign::new(&["AF"]);
    let magic = sample("magic");
    campaign.finish(
        &["--until-crash", "-E", "500000"],
        "env".as_ref(),
        &["A=1", magic.to_str().unwrap(), "@@"],
    );
    assert!(campaign.finds("crashes")[0].starts_with(b"AFL"));
    assert_eq!(campaign.stats()["reset"], "snapshot");
}
