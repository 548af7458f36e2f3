"""Fuzzes thirty Debian programs, and checks each corpus against native runs."""

import argparse
from collections.abc import Mapping

from benchmark.options import add_shared_options, positive, ptfuzz_executable, run_script
from benchmark.report import print_table
from benchmark.shell import BenchError, install_packages, note

from . import seeds
from .programs import PROGRAMS, SEED_PACKAGES
from .trial import Result, Trial, build_checker

MOST_RUNS = 90
"""The percentage of its runs from which a program counts as restored in place."""


def parse_arguments() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(prog="scripts/sweep", description=__doc__)
    add_shared_options(parser, [program.name for program in PROGRAMS], "ptfuzz-sweep")
    add = parser.add_argument
    add("--files", type=positive, default=100, help="most corpus files to check (default: %(default)s)")
    add("--resume", action="store_true", help="keep the results of the programs that have passed")
    return parser.parse_args()


def print_results(results: Mapping[str, Result], seconds: int) -> None:
    """Prints a row for each program, and the totals."""
    columns = {
        "corpus": "corpus_count",
        "stability": "stability",
        "crashes": "saved_crashes",
        "false crashes": "saved_unconfirmed",
        "restored in place": "restored_in_place",
        "commonest obstacle": "restore_obstacle",
    }
    rows = [
        [
            name,
            f"{result.rate:,.0f}",
            result.corpus,
            *(result.stats.get(key, "-") for key in columns.values()),
        ]
        for name, result in results.items()
    ]
    header = ["program", "runs per CPU-second", "status and output", *columns]
    print_table(f"Campaigns of {seconds} s", header, rows)
    passed = sum(result.passed for result in results.values())
    restored = sum(result.restored_share >= MOST_RUNS for result in results.values())
    print(
        f"\n{passed} of {len(results)} pass; {restored} restore {MOST_RUNS}% or more of their runs in place."
    )


def run() -> None:
    """Prepares everything first, so that no build disturbs or interrupts the measurements."""
    options = parse_arguments()
    # A recipe may use any of the programs.
    install_packages([*SEED_PACKAGES, *(program.package for program in PROGRAMS)])
    chosen = {each: seeds.write(each, options.work) for each in PROGRAMS if each.name in options.programs}
    if options.seeds_only:
        return
    tools = ptfuzz_executable(options), build_checker(options.work)
    trial = Trial(*tools, options.core, options.seconds, options.files, options.work / "results")
    results = {each.name: trial.result(each, folder, options.resume) for each, folder in chosen.items()}
    print_results(results, options.seconds)
    note(f"\nFindings and logs are in {trial.results}")
    if failed := [name for name, result in results.items() if not result.passed]:
        raise BenchError(f"these failed: {' '.join(failed)}")


def main() -> None:
    """Runs the sweep."""
    run_script("sweep", run)
