"""The search benchmark's results as Markdown tables."""

import math
import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from ..report import LEAST_TRUSTED_SHARE, print_table
from .series import Series, verdict

Results = Mapping[str, Mapping[str, Series]]
"""By program, then by label. What has no finished trial is absent."""


def count(value: float) -> str:
    """A number of branches, files or runs."""
    return f"{value:,.0f}"


def moment(seconds: float) -> str:
    """The time at which a goal was reached."""
    return "never" if math.isinf(seconds) else f"{seconds:g} s"


def spread(values: Sequence[float], show: Callable[[float], str]) -> str:
    """The median and the range."""
    if min(values) == max(values):
        return show(values[0])
    return f"{show(statistics.median(values))} ({show(min(values))} to {show(max(values))})"


def gain(ratios: Sequence[float]) -> str:
    """The median of `ratios`, as a change."""
    return f"{statistics.median(ratios) - 1:+.1%}"


def print_duel(results: Results, label: str, baseline: str, seconds: int, paper: float | None) -> None:
    """Prints how `label` does against `baseline` on each program that both have run, and over them all."""
    rows, branches, files, times = [], [], [], []
    verdicts: Counter[str] = Counter()
    for program, row in results.items():
        if label not in row or baseline not in row:
            continue
        ours, theirs = row[label], row[baseline]
        reached, outcome = ours.times_to_reach(theirs.branches), verdict(ours, theirs)
        branches.append(ours.branches / theirs.branches)
        files.append(ours.files / theirs.files)
        times.append(statistics.median(reached))
        verdicts[outcome] += 1
        finals = [spread(each.finals, count) for each in (ours, theirs)]
        rows.append(
            [program, *finals, gain(branches[-1:]), outcome, spread(reached, moment), gain(files[-1:])]
        )
    if not rows:
        return
    tally = ", ".join(f"{number} {outcome}" for outcome, number in sorted(verdicts.items()))
    time = statistics.median(times)
    share = "" if math.isinf(time) else f", {time / seconds:.1%} of the time"
    rows.append(["median", "", "", gain(branches), tally, moment(time) + share, gain(files)])
    if paper is not None:
        rows.append(["the paper", *[""] * 5, f"{paper:+.1%}"])
    header = ["program", label, baseline, "branches", "result", f"reaches {baseline}'s median", "queue size"]
    print_table(f"{label} against {baseline}: branches after {seconds} s", header, rows)


def print_trials(results: Results) -> None:
    """Prints what each fuzzer did, whom it beat, and whether its figures can be trusted."""
    rows = [
        [
            program,
            label,
            str(len(series.results)),
            spread(series.finals, count),
            ", ".join(name for name, other in row.items() if verdict(series, other) == "ahead") or "-",
            count(statistics.median(int(each.stats["execs_done"]) for each in series.results)),
            count(series.files),
            str(sum(each.coverage.lost_files for each in series.results)),
            " ".join(f"{each.core_share:.0%}" + "!" * each.starved for each in series.results),
        ]
        for program, row in results.items()
        for label, series in row.items()
    ]
    header = ["program", "fuzzer", "trials", "branches", "ahead of", "runs", "queue", "lost", "core share"]
    print_table("Trials", header, rows)
    if any(series.starved for row in results.values() for series in row.values()):
        print(f"\nA trial marked ! got under {LEAST_TRUSTED_SHARE:.0%} of its core, and proves nothing.")
        print("Repeat with --redo-starved on an idle machine before quoting these.")
