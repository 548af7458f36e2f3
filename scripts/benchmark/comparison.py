"""Times ptfuzz on Debian's own binaries beside AFL++ on instrumented builds of the same versions.

afl-source is the program under AFL++'s fork server. afl-persistent is AFL++'s best case, for xmllint and
djpeg: a harness from targets/ that does the program's parsing in a loop, takes its input from shared memory
and prints nothing. All get the same seeds and the same core, and are charged the CPU time of their whole
process tree. The fixed corpus is an equal sample of ptfuzz's queue and of afl-source's, which each entrant
runs through its `showmap -C`.
"""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from . import report, seeds
from .estimate import Estimate, build_estimator, estimate, print_estimates
from .instrument import instrumented, persistent
from .meter import keep_off
from .observer import compare_observer
from .options import add_shared_options, ptfuzz_executable
from .programs import BENCH_SET, OTHERS, Program, named, names
from .shell import CHECKOUT, install_packages, note, output_of
from .trials import Campaign, Entrant, Replay, Track, fixed_corpus, our_entrant

BALLAST = "ballast"
BALLAST_MEGABYTES = (0, 64)


def parse_arguments(arguments: Sequence[str], epilog: str) -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        epilog=epilog,
    )
    usual, others = [*names(BENCH_SET), BALLAST], names(OTHERS)
    add_shared_options(parser, [*usual, *others], "ptfuzz-bench", usual=usual)
    add = parser.add_argument
    about = f"run the programs that ptfuzz has not been tuned to: {' '.join(others)}"
    add("--others", action="store_const", dest="programs", const=others, help=about)
    add("--only", choices=["ptfuzz", "afl"], help="leave the other fuzzer out")
    add("--no-corpus", action="store_true", help="leave out the fixed corpus and the PT estimate")
    add(
        "--no-estimate", action="store_true", help="leave out the PT estimate, which needs a build of its own"
    )
    add("--observer", action="store_true", help="measure only what the eBPF observer costs")
    return parser.parse_args(arguments)


def entrants_for(program: Program, ptfuzz: Path | None, with_afl: bool, work: Path) -> list[Entrant]:
    """Those who run `program`: ptfuzz first, and then AFL++'s fork server."""

    def afl(name: str, target: Sequence[str], *flags: str) -> Entrant:
        return Entrant(f"afl-{name}", ["afl-fuzz", *flags], ["afl-showmap", *flags], target)

    entrants = [our_entrant(ptfuzz, program.untouched)] if ptfuzz else []
    if with_afl:
        entrants.append(afl("source", [str(instrumented(program, work)), *program.arguments]))
        if program.harness:
            entrants.append(afl("persistent", [str(persistent(program.harness, work))]))
        if "AFL_PATH" in os.environ and Path(os.environ["AFL_PATH"], "afl-qemu-trace").exists():
            entrants.append(afl("qemu", program.untouched, "-Q"))
    return entrants


def compare(lineup: dict[str, list[Entrant]], estimator: Path | None, options: argparse.Namespace) -> None:
    """Runs the programs and prints their tables."""
    campaigns: dict[str, dict[str, Campaign]] = {}
    replays: dict[str, dict[str, Replay]] = {}
    estimates: dict[str, Estimate] = {}
    for program, entrants in lineup.items():
        track = Track(options.core, options.seconds, options.work / "results" / program)
        seed_folder = seeds.write(program, options.work)
        row = campaigns[program] = {each.name: track.campaign(each, seed_folder) for each in entrants}
        header, rows = report.health({program: row})
        for each in rows:
            report.note_row(header, each)
        header, rows = report.comparison({f"{program}, runs per CPU-second": row}, as_time=False)
        report.note_row(header, rows[0])
        if not options.no_corpus:
            # Further queues of AFL++'s would give its taste in inputs more weight.
            corpus = fixed_corpus([campaign.queue for campaign in row.values()][:2])
            replays[program] = {
                each.name: track.replay(each, corpus, row[each.name].rate) for each in entrants
            }
            header, rows = report.comparison({f"{program}, microseconds": replays[program]}, as_time=True)
            report.note_row(header, rows[0])
            if estimator:
                estimates[program] = estimate(estimator, options.core, entrants[0].target, corpus)
    report.print_comparison(f"Runs per CPU-second in {options.seconds} s", campaigns, as_time=False)
    if replays:
        report.print_comparison("CPU microseconds per file of one fixed corpus", replays, as_time=True)
    if estimates:
        print_estimates(estimates)
    report.print_table("Campaigns", *report.health(campaigns))


def weigh_ballast(ptfuzz: Path, options: argparse.Namespace) -> None:
    """Fuzzes one program with and without much memory that its runs hardly write."""
    track = Track(options.core, options.seconds, options.work / "results" / BALLAST)
    seed_folder, binary = options.work / "seeds" / BALLAST, options.work / BALLAST
    seed_folder.mkdir(parents=True, exist_ok=True)
    (seed_folder / "text").write_text("some text")
    campaigns = {}
    for megabytes in BALLAST_MEGABYTES:
        source = str(CHECKOUT / "targets/ballast.c")
        output_of("cc", "-O2", "-s", f"-DMEGABYTES={megabytes}", source, "-o", str(binary))
        entrant = our_entrant(ptfuzz, [str(binary), "@@"], name=f"{megabytes}MB")
        campaigns[megabytes] = track.campaign(entrant, seed_folder)
    report.print_ballast(campaigns)


def weigh_observer(programs: list[Program], options: argparse.Namespace) -> None:
    """Fuzzes each program with and without the eBPF observer."""
    install_packages([program.package for program in programs])
    ptfuzz = ptfuzz_executable(options)
    compare_observer(
        {
            program.name: (
                Track(options.core, options.seconds, options.work / "results" / program.name),
                our_entrant(ptfuzz, program.untouched),
                seeds.write(program.name, options.work),
            )
            for program in programs
        }
    )


def run(arguments: Sequence[str], epilog: str) -> None:
    """Prepares everything first, so that no build disturbs or interrupts the measurements."""
    options = parse_arguments(arguments, epilog)
    programs = named(options.programs)
    if options.seeds_only:
        for program in programs:
            seeds.write(program.name, options.work)
        return

    if options.observer:
        weigh_observer(programs, options)
        return

    with_afl = options.only != "ptfuzz"
    install_packages(["gcc", "libc6-dev", *(program.package for program in programs), *["afl++"] * with_afl])
    ptfuzz = None if options.only == "afl" else ptfuzz_executable(options)
    with_estimate = ptfuzz and programs and not options.no_corpus and not options.no_estimate
    estimator = build_estimator() if with_estimate else None
    lineup = {program.name: entrants_for(program, ptfuzz, with_afl, options.work) for program in programs}

    keep_off(options.core)
    if lineup:
        compare(lineup, estimator, options)
    if ptfuzz and BALLAST in options.programs:
        weigh_ballast(ptfuzz, options)
    note(f"\nQueues and logs are in {options.work / 'results'}")
