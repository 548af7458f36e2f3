"""Compares the branches that ptfuzz and AFL++ with CmpLog cover over time.

Finished trials are stored, so the same command carries on where it stopped.
"""

import argparse
import os
import shlex
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..options import absolute, cache_folder, positive, ptfuzz_executable
from ..programs import BENCH_SET, HELD_OUT
from ..report import OURS
from ..shell import CHECKOUT, BenchError, install_packages, note
from . import lineup, tables
from .series import Series
from .trial import Trial
from .workers import exit_on_termination, run_all

AFL = "afl++"


@dataclass(frozen=True)
class Variant:
    """One side of a comparison."""

    label: str
    arguments: Sequence[str] = ()
    executable: Path | None = None
    paper: float | None = None
    """How many more paths than AFL the CollAFL paper reports for it."""


POLICIES = (
    Variant("colliding", ("--policy", "afl", "--colliding-map")),
    Variant("tables", ("--policy", "afl"), paper=0.099),
    Variant("br", ("--policy", "br"), paper=0.208),
    Variant("desc", ("--policy", "desc"), paper=0.172),
    Variant("mem", ("--policy", "mem"), paper=0.157),
)
# The largest of the bench set, since collisions grow with the number of edges.
POLICY_PROGRAMS = ("readelf", "xmllint", "tcpdump")


def variant(text: str) -> Variant:
    """Parses `LABEL[=[FILE] [ARGUMENTS]]`."""
    label, _, command = text.partition("=")
    words = shlex.split(command)
    if label == AFL and words:
        raise argparse.ArgumentTypeError(f"{AFL} stands for AFL++ and takes no command")
    if words and not words[0].startswith("-"):
        return Variant(label, words[1:], absolute(words[0]))
    return Variant(label, words)


def parse_arguments(arguments: Sequence[str]) -> argparse.Namespace:
    """The command line, with the defaults that depend on the comparison filled in."""
    parser = argparse.ArgumentParser(prog="scripts/bench search", description=__doc__)
    names, cores = [program.name for program in BENCH_SET], sorted(os.sched_getaffinity(0))
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--only", choices=["ptfuzz", "afl"], help="leave the other fuzzer out")
    mode("--policies", action="store_true", help="compare the seed policies and the colliding hash")
    mode(
        "--variant",
        type=variant,
        action="append",
        metavar="'LABEL[=[FILE] [ARGUMENTS]]'",
        help=f"compare these instead (repeatable); the first is the baseline, and {AFL} is AFL++",
    )
    add = parser.add_argument
    add("--programs", nargs="*", choices=names, help="what to run (default: all, or three with --policies)")
    add("--held-out", action="store_true", help="add the two programs that are kept out of tuning")
    add("--seconds", type=positive, help="length of a trial (default: 300, or 60 for policies and variants)")
    add("--trials", type=positive, default=3, help="for each fuzzer and program (default: %(default)s)")
    add(
        "--cores",
        type=int,
        nargs="+",
        choices=cores,
        default=cores[-1:],
        metavar="CORE",
        help="the numbers of the cores to run a trial on at a time (default: %(default)s)",
    )
    add("--redo-starved", action="store_true", help="repeat stored trials that shared their core")
    add("--report", action="store_true", help="run nothing, and print what is stored")
    add("--ptfuzz", type=absolute, metavar="FILE", help="the executable (default: a release build)")
    add(
        "--work",
        type=absolute,
        default=cache_folder("ptfuzz-bench"),
        help="builds and results (default: %(default)s)",
    )
    options = parser.parse_args(arguments)

    if options.programs is None:
        options.programs = POLICY_PROGRAMS if options.policies else names
    if not options.programs and not options.held_out:
        parser.error("--programs needs a name, unless --held-out is given")
    options.seconds = options.seconds or (60 if options.policies or options.variant else 300)
    if options.policies:
        options.variant = POLICIES
    elif not options.variant:
        sides = {"afl": Variant(AFL), "ptfuzz": Variant(OURS)}
        options.variant = [each for name, each in sides.items() if options.only in (None, name)]
    if len({each.label for each in options.variant}) < len(options.variant):
        parser.error("each variant needs a label of its own")
    return options


def plan(options: argparse.Namespace, copies: Path) -> list[Trial]:
    """Builds what is missing. Fuzzers take turns in the list, so that a noisy hour hurts all alike."""
    programs = [each for each in BENCH_SET if each.name in options.programs] + [*HELD_OUT] * options.held_out
    variants: Sequence[Variant] = options.variant
    ours = [each for each in variants if each.label != AFL]
    tools = ["bubblewrap", "clang", "gcc", "libc6-dev", "libclang-rt-dev", "llvm"]
    install_packages([*tools, *(each.package for each in programs), *["afl++"] * (len(ours) < len(variants))])
    default = options.ptfuzz or CHECKOUT / "target/release/ptfuzz"
    # A report is about the build that ran, so it must not make a new one.
    if not options.report and not all(each.executable for each in ours):
        default = ptfuzz_executable(options)
    executables = {each.label: lineup.frozen(each.executable or default, copies) for each in ours}

    pairs = []
    for program in programs:
        subject = lineup.subject(program, options.work)
        for each in variants:
            if each.label == AFL:
                contestant = lineup.afl_contestant(each.label, program, options.work)
            else:
                contestant = lineup.our_contestant(
                    each.label, executables[each.label], each.arguments, program
                )
            pairs.append((subject, contestant))
    return [
        Trial(subject, contestant, options.seconds, number, options.work / "search")
        for number in range(1, options.trials + 1)
        for subject, contestant in pairs
    ]


def is_due(trial: Trial, redo_starved: bool) -> bool:
    """Whether `trial` has to run."""
    result = trial.stored()
    return result is None or (redo_starved and result.starved)


def report(trials: Sequence[Trial], options: argparse.Namespace) -> None:
    """Prints the tables for those of `trials` that are stored."""
    results: dict[str, dict[str, Series]] = {trial.subject.program.name: {} for trial in trials}
    missing = 0
    for trial in trials:
        row, label = results[trial.subject.program.name], trial.contestant.label
        if result := trial.stored():
            row[label] = Series([*row[label].results, result] if label in row else [result])
        else:
            missing += 1
    baseline, *others = options.variant
    for each in others:
        tables.print_duel(results, each.label, baseline.label, options.seconds, each.paper)
    tables.print_trials(results)
    if missing:
        print(f"\nIncomplete: {missing} of {len(trials)} trials have no result.")


def run(arguments: Sequence[str]) -> None:
    """Runs the trials that are not stored yet, and reports."""
    options = parse_arguments(arguments)
    exit_on_termination()
    options.work.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="fuzzers-", dir=options.work) as copies:
        trials = plan(options, Path(copies))
        # Variants that differ only in their labels share their trials.
        due = (
            {}
            if options.report
            else {each.path: each for each in trials if is_due(each, options.redo_starved)}
        )
        if due:
            note(f"Running {len(due)} of {len(trials)} trials of {options.seconds} s")
        finished = run_all(list(due.values()), set(options.cores))
    report(trials, options)
    if not finished:
        raise BenchError("some trials failed, for the reasons above; the same command tries them again")
