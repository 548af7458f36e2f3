"""What the eBPF observer costs: the same repeatable campaign with and without it, turn about."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from .meter import Usage
from .report import print_as_measured
from .shell import BenchError, note
from .trials import Entrant, Track, folder_in_memory, read_stats

TRACERS = ("soft", "none")
ROUNDS = 6
PILOT_RUNS = 5000


def fuzz(track: Track, entrant: Entrant, options: Sequence[str], *, observed: bool) -> tuple[Usage, int]:
    """The usage of one campaign, and its number of runs."""
    with folder_in_memory() as scratch:
        options = [*options, "-s", "1", "-o", str(scratch / "out"), *["--no-observer"] * (not observed)]
        usage = track.run([*entrant.fuzz, *options, "--", *entrant.target], scratch, "observer.log")
        stats = read_stats(scratch / "out/default")
    if observed and stats["observer"] != "ebpf":
        raise BenchError("the observer cannot run here; `ptfuzz doctor` says why")
    return usage, int(stats["execs_done"])


def weigh(track: Track, entrant: Entrant, options: Sequence[str]) -> tuple[float, float, list[float]]:
    """CPU seconds to start without and with the observer, and each round's ratio of the time per run."""
    pilot, runs = fuzz(track, entrant, [*options, "-E", str(PILOT_RUNS)], observed=False)
    runs = max(PILOT_RUNS, int(runs / pilot.cpu_seconds * track.seconds / ROUNDS))
    start = [
        min(fuzz(track, entrant, [*options, "-E", "1"], observed=observed)[0].cpu_seconds for _ in range(3))
        for observed in (False, True)
    ]
    ratios = []
    for turn in range(ROUNDS):
        cost = {}
        for observed in (turn % 2 == 0, turn % 2 == 1):
            usage, done = fuzz(track, entrant, [*options, "-E", str(runs)], observed=observed)
            cost[observed] = (usage.cpu_seconds - start[observed]) / done
        ratios.append(cost[True] / cost[False])
    return start[False], start[True], ratios


def rows(trials: Mapping[str, tuple[Track, Entrant, Path]]) -> Iterator[list[str]]:
    """Under each tracer, a row for each program and one for all."""
    for tracer in TRACERS:
        medians = []
        for program, (track, entrant, seeds) in trials.items():
            note(f"{program}: with and without the observer, under {tracer}")
            without, observed, ratios = weigh(track, entrant, ["-i", str(seeds), "--tracer", tracer])
            medians.append(statistics.median(ratios))
            spread = f"{min(ratios) - 1:+.1%} to {max(ratios) - 1:+.1%}"
            yield [program, tracer, f"{medians[-1] - 1:+.1%}", spread, f"{without:.2f}, {observed:.2f}"]
        yield ["all", tracer, f"{statistics.geometric_mean(medians) - 1:+.1%}", "", ""]


def compare_observer(trials: Mapping[str, tuple[Track, Entrant, Path]]) -> None:
    """Prints the cost for each program, given its track, its entrant and its seeds."""
    header = ["program", "tracer", "CPU time per run", "rounds", "CPU seconds to start without, with"]
    print_as_measured("Cost of the eBPF observer", header, rows(trials))
