"""Times ptfuzz on Debian's own binaries beside AFL++ on instrumented builds of the same versions."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path

from . import corpus_tools, coverage_report, daemons, heap, report, seeds, solving, workers
from .estimate import Estimate, build_estimator, estimate, print_estimates
from .instrument import instrumented
from .observer import compare_observer
from .options import add_shared_options, ptfuzz_executable, run_script
from .programs import BENCH_SET, Program
from .scale import cli as scale
from .search import cli as search
from .shell import CHECKOUT, install_packages, note, output_of
from .trials import Campaign, Entrant, Replay, Track, fixed_corpus

OTHER_BENCHMARKS: dict[str, Callable[[list[str]], None]] = {
    "search": search.run,
    "scale": scale.run,
    "cov": coverage_report.run,
    "corpus-tools": corpus_tools.run,
    "daemons": daemons.run,
    "solving": solving.run,
    "heap": heap.run,
    "workers": workers.run,
}
BALLAST = "ballast"
BALLAST_MEGABYTES = (0, 64)


def parse_arguments() -> argparse.Namespace:
    """The command line."""
    epilog = f"Other benchmarks, each with a --help of its own: scripts/bench {'|'.join(OTHER_BENCHMARKS)}"
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__, epilog=epilog)
    add_shared_options(parser, [*(program.name for program in BENCH_SET), BALLAST], "ptfuzz-bench")
    add = parser.add_argument
    add("--only", choices=["ptfuzz", "afl"], help="leave the other fuzzer out")
    add("--no-corpus", action="store_true", help="leave out the fixed corpus and the PT estimate")
    add("--observer", action="store_true", help="measure only what the eBPF observer costs")
    return parser.parse_args()


def our_entrant(ptfuzz: Path, target: list[str], name: str = report.OURS) -> Entrant:
    """ptfuzz with its default settings."""
    return Entrant(name, [str(ptfuzz)], [str(ptfuzz), "showmap"], target)


def entrants_for(program: Program, ptfuzz: Path | None, with_afl: bool, work: Path) -> list[Entrant]:
    """Those who run `program`, ptfuzz first."""
    untouched = [f"/usr/bin/{program.name}", *program.arguments]
    entrants = [our_entrant(ptfuzz, untouched)] if ptfuzz else []
    if with_afl:
        rebuilt = [str(instrumented(program, work)), *program.arguments]
        entrants.append(Entrant("afl-source", ["afl-fuzz"], ["afl-showmap"], rebuilt))
        if "AFL_PATH" in os.environ and Path(os.environ["AFL_PATH"], "afl-qemu-trace").exists():
            entrants.append(Entrant("afl-qemu", ["afl-fuzz", "-Q"], ["afl-showmap", "-Q"], untouched))
    return entrants


def compare(lineup: dict[str, list[Entrant]], estimator: Path | None, options: argparse.Namespace) -> None:
    """Runs the bench set and prints its tables."""
    campaigns: dict[str, dict[str, Campaign]] = {}
    replays: dict[str, dict[str, Replay]] = {}
    estimates: dict[str, Estimate] = {}
    for program, entrants in lineup.items():
        track = Track(options.core, options.seconds, options.work / "results" / program)
        seed_folder = seeds.write(program, options.work)
        row = campaigns[program] = {each.name: track.campaign(each, seed_folder) for each in entrants}
        if not options.no_corpus:
            corpus = fixed_corpus([campaign.queue for campaign in row.values()])
            replays[program] = {
                each.name: track.replay(each, corpus, row[each.name].rate) for each in entrants
            }
            if estimator:
                estimates[program] = estimate(estimator, options.core, entrants[0].target, corpus)
    report.print_comparison(f"Runs per CPU-second in {options.seconds} s", campaigns, as_time=False)
    if replays:
        report.print_comparison("CPU microseconds per file of one fixed corpus", replays, as_time=True)
    if estimates:
        print_estimates(estimates)
    report.print_health(campaigns)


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
        entrant = our_entrant(ptfuzz, [str(binary), "@@"], f"{megabytes}MB")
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
                entrants_for(program, ptfuzz, with_afl=False, work=options.work)[0],
                seeds.write(program.name, options.work),
            )
            for program in programs
        }
    )


def run(options: argparse.Namespace) -> None:
    """Prepares everything first, so that no build disturbs or interrupts the measurements."""
    programs = [program for program in BENCH_SET if program.name in options.programs]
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
    estimator = build_estimator() if ptfuzz and programs and not options.no_corpus else None
    lineup = {program.name: entrants_for(program, ptfuzz, with_afl, options.work) for program in programs}

    # The sampling happens in this process, which stays off the measured core if it can.
    os.sched_setaffinity(0, os.sched_getaffinity(0) - {options.core} or {options.core})
    if lineup:
        compare(lineup, estimator, options)
    if ptfuzz and BALLAST in options.programs:
        weigh_ballast(ptfuzz, options)
    note(f"\nQueues and logs are in {options.work / 'results'}")


def main() -> None:
    """Runs the benchmark."""
    if sys.argv[1:] and sys.argv[1] in OTHER_BENCHMARKS:
        run_script("bench", lambda: OTHER_BENCHMARKS[sys.argv[1]](sys.argv[2:]))
    else:
        run_script("bench", lambda: run(parse_arguments()))
