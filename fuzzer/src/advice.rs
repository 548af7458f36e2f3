//! What is wrong with a campaign, judged by its figures, and what to do about it.

use std::time::Duration;

use crate::output::Stats;
use crate::text;

/// In percent.
pub const LEAST_STABILITY: f64 = 90.0;
const LEAST_RESTORED: f64 = 50.0;
const MOST_TIMEOUTS: f64 = 2.0;
/// Runs a second.
const LEAST_RATE: f64 = 100.0;
/// Rates and shares mean little before this much of a session, by time or by runs.
const WARM_UP: (Duration, u64) = (Duration::from_secs(10), 50);
/// A campaign with no find at all has had its chance after this long, or this many runs.
const FIRST_FIND: (Duration, u64) = (Duration::from_secs(30), 100_000);
/// A campaign is stuck once it has gone this long, and half of its life, without a find.
const STUCK: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Topic {
    NoCoverage,
    NoFinds,
    Timeouts,
    NoRestore,
    Slow,
    Unstable,
    Killed,
    Unconfirmed,
    LostTraces,
    LostEvents,
    Stuck,
}

pub struct Advice {
    pub topic: Topic,
    pub text: String,
}

/// The gravest first.
pub fn on(stats: &Stats) -> Vec<Advice> {
    let mut all = Vec::new();
    let mut advise = |topic, text: String| all.push(Advice { topic, text });
    let Stats { history, session_runs, session_time, restored, .. } = stats;
    if !stats.is_fuzzing {
        return all;
    }
    let has_coverage = stats.tracer != "none";
    let is_warm = *session_time >= WARM_UP.0;
    let has_runs = is_warm || *session_runs >= WARM_UP.1;
    let timeouts = 100.0 * stats.timeouts as f64 / (*session_runs).max(1) as f64;

    if has_coverage && stats.edges == 0 {
        advise(
            Topic::NoCoverage,
            "no covered code runs; check the target's arguments and any --cover".into(),
        );
    } else if has_coverage
        && stats.found == 0
        && (history.run_time >= FIRST_FIND.0 || history.runs >= FIRST_FIND.1)
    {
        let text = "no mutant has reached new code, so the target may never read its input; check its \
                    arguments and the place of @@, and give -i inputs that it accepts";
        advise(Topic::NoFinds, text.into());
    }
    if has_runs && timeouts > MOST_TIMEOUTS {
        let limit = stats.time_limit.as_millis();
        let text = format!(
            "{timeouts:.0}% of runs time out; raise -t above {limit} ms if they are merely slow, or lower it if they hang"
        );
        advise(Topic::Timeouts, text);
    }
    if let Some(obstacle) = stats.obstacle.as_ref().filter(|_| has_runs && *restored < LEAST_RESTORED) {
        let text = format!(
            "only {restored:.0}% of runs were restored in place ({obstacle}), and the others are several times slower"
        );
        advise(Topic::NoRestore, text);
    }
    if is_warm && stats.minute_rate < LEAST_RATE {
        let text = "runs are slow; try smaller seeds, arguments that make the target do less, or --snapshot-at \
                    and --exit-at to skip a slow start or end";
        advise(Topic::Slow, text.into());
    }
    if stats.stability() < LEAST_STABILITY {
        let text = format!(
            "{:.0}% of edges vary between runs of one input and are ignored; turn off the target's threads or \
             randomness, or narrow --cover",
            100.0 - stats.stability()
        );
        advise(Topic::Unstable, text);
    }
    if stats.killed_runs > 0 {
        let runs = text::counted(stats.killed_runs as usize, "run was", "runs were");
        advise(
            Topic::Killed,
            format!("{runs} killed, usually for taking too much memory; see killed/ and --rss-limit"),
        );
    }
    if stats.unconfirmed > stats.crashes {
        let text = "most crashes do not repeat in a new process; see unconfirmed/, and try --reset fork";
        advise(Topic::Unconfirmed, text.into());
    }
    if stats.traces_lost > session_runs / 100 {
        let text =
            "over 1% of PT traces are incomplete, so finds are missed; narrow --cover, or try --tracer soft";
        advise(Topic::LostTraces, text.into());
    }
    if let Some(lost @ 1..) = stats.observer_dropped {
        let text = format!(
            "the eBPF observer lost {lost} events, so a crash in a helper process may have gone unseen"
        );
        advise(Topic::LostEvents, text);
    }
    if has_coverage && stats.found > 0 && stats.since_find >= STUCK.max(history.run_time / 2) {
        let text = format!(
            "nothing new for {}; add seeds with -i or a dictionary with -x, or fuzz other arguments of the target",
            text::span(stats.since_find)
        );
        advise(Topic::Stuck, text);
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_fault_gets_its_own_advice_and_health_gets_none() {
        let topics_after = |change: fn(&mut Stats)| {
            let minute = Duration::from_secs(60);
            let mut stats =
                Stats { is_fuzzing: true, tracer: "soft".into(), edges: 100, found: 5, ..Stats::default() };
            (stats.session_runs, stats.session_time, stats.minute_rate) = (600_000, minute, 1e4);
            (stats.history.runs, stats.history.run_time, stats.restored) = (600_000, minute, 99.0);
            stats.obstacle = Some("the target forks".into());
            change(&mut stats);
            Vec::from_iter(on(&stats).into_iter().map(|advice| advice.topic))
        };
        assert_eq!(topics_after(|_| {}), []);
        assert_eq!(topics_after(|stats| (stats.edges, stats.tracer) = (0, "none".into())), []);
        assert_eq!(topics_after(|stats| (stats.edges, stats.is_fuzzing) = (0, false)), []);
        assert_eq!(topics_after(|stats| stats.edges = 0), [Topic::NoCoverage]);
        assert_eq!(topics_after(|stats| stats.found = 0), [Topic::NoFinds]);
        assert_eq!(topics_after(|stats| stats.timeouts = 30_000), [Topic::Timeouts]);
        assert_eq!(topics_after(|stats| stats.restored = 1.0), [Topic::NoRestore]);
        assert_eq!(topics_after(|stats| stats.minute_rate = 9.0), [Topic::Slow]);
        assert_eq!(topics_after(|stats| stats.unstable_edges = 20), [Topic::Unstable]);
        assert_eq!(topics_after(|stats| stats.killed_runs = 1), [Topic::Killed]);
        assert_eq!(topics_after(|stats| stats.unconfirmed = 1), [Topic::Unconfirmed]);
        assert_eq!(topics_after(|stats| stats.traces_lost = 9000), [Topic::LostTraces]);
        assert_eq!(topics_after(|stats| stats.observer_dropped = Some(1)), [Topic::LostEvents]);
        assert_eq!(topics_after(|stats| stats.since_find = STUCK), [Topic::Stuck]);
    }
}
