"""What heap checking costs on the bench set, and whether valgrind agrees with what it reports."""

import argparse
import json
import subprocess
import time
from collections.abc import Sequence
from pathlib import Path

from . import seeds
from .options import add_shared_options, positive, ptfuzz_executable
from .programs import BENCH_SET, Program, named, names
from .report import print_as_measured
from .shell import CHECKOUT, install_packages, output_of, with_input
from .trials import Track, folder_in_memory, our_entrant

VALGRIND_STATUS = 99


def is_disputed(program: Program, finding: Path) -> bool:
    """Whether valgrind sees no bad access or release when `program` runs on `finding`."""
    valgrind = ["valgrind", "-q", "--undef-value-errors=no", f"--error-exitcode={VALGRIND_STATUS}"]
    done = subprocess.run(
        [*valgrind, *with_input(program.untouched, finding)], capture_output=True, check=False
    )
    return done.returncode != VALGRIND_STATUS


def weigh(ptfuzz: Path, program: Program, options: argparse.Namespace) -> list[str]:
    """One row: a campaign with heap checking beside one without."""
    track = Track(options.core, options.seconds, options.work / "heap" / program.name)
    seed_folder = seeds.write(program.name, options.work)
    checked, unchecked = (
        track.campaign(our_entrant(ptfuzz, program.untouched, *flags, name=name), seed_folder)
        for name, flags in (("checked", []), ("unchecked", ["--no-heap-check"]))
    )
    findings = sorted((checked.queue.parent / "memory-errors").glob("id:*"))
    stats = checked.stats
    return [
        program.name,
        f"{int(stats['heap_check_ms']) / 1000 / options.seconds:.1%}",
        f"{checked.rate / unchecked.rate - 1:+.1%}",
        stats["heap_checks"],
        f"{stats['heap_backlog']} of {stats['corpus_count']}",
        str(len(findings)),
        str(sum(is_disputed(program, finding) for finding in findings)),
    ]


def time_triage(ptfuzz: Path, count: int) -> list[str]:
    """One row: two triages of `count` different crashes of the sample with five bugs."""
    with folder_in_memory() as scratch:
        target, out = str(scratch / "planted"), scratch / "out"
        output_of("cc", "-O2", "-s", str(CHECKOUT / "targets/planted.c"), "-o", target)
        (scratch / "seed").write_text("fine")
        output_of(str(ptfuzz), "-E", "1", "-i", str(scratch / "seed"), "-o", str(out), target, "@@")
        for number in range(count):
            crash = bytes([b"abcde"[number % 5], *(number // 5).to_bytes(3)[::-1]])
            (out / f"default/crashes/id:{number:06}").write_bytes(crash)
        times = []
        for _ in range(2):
            started = time.monotonic()
            bugs = json.loads(output_of(str(ptfuzz), "triage", str(out), "--json"))["bugs"]
            times.append(f"{time.monotonic() - started:.1f}")
    return [str(count), str(len(bugs)), *times]


def run(arguments: Sequence[str]) -> None:
    """Fuzzes each program with and without heap checking, and then times a large triage."""
    parser = argparse.ArgumentParser(prog="scripts/bench heap", description=__doc__)
    add_shared_options(parser, names(BENCH_SET), "ptfuzz-bench", with_seeds=False)
    parser.add_argument("--crashes", type=positive, default=10_000, help="to triage (default: %(default)s)")
    options = parser.parse_args(arguments)
    programs = named(options.programs)
    install_packages(["valgrind", *(program.package for program in programs)])
    ptfuzz = ptfuzz_executable(options)
    header = ["program", "share of time", "runs per CPU-second", "checks", "waiting", "reports", "disputed"]
    rows = (weigh(ptfuzz, program, options) for program in programs)
    print_as_measured(f"Heap checking in {options.seconds} s", header, rows)
    header = ["crashes", "bugs", "seconds", "seconds again"]
    print_as_measured("Triage", header, [time_triage(ptfuzz, options.crashes)])
