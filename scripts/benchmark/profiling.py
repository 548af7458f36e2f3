"""Splits ptfuzz's CPU time into its parts, and measures how far it is above the target's own work.

perf samples one core while a campaign runs, and then while `showmap -C` runs a sample of its queue, once
translated and once under `--tracer none`. The floor is the user-mode time of original code in the second:
that of the program and all its libraries from the snapshot point on, with no kernel time. Translated is the
same code with its counters, and whole is all of showmap, its start-up and the reading of files included.

What it cannot tell apart: counters from the rest of translation; page faults that the target would have
anyway from those that track its writes; the map check, hand-over and translating that the fuzzer does for
solving and heap checks from the rest. Callers are guessed from the stack. Other holds start-up, native runs,
interrupts, reading and writing files, and perf's own notes of mappings. Under `--tracer none` each system
call is a signal, which may slow the code after it and so raise the floor a little. This needs root and a
ptfuzz with symbols.
"""

import argparse
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from . import seeds
from .attribution import Attribution, Part
from .meter import keep_off
from .options import add_shared_options, ptfuzz_executable
from .perf_data import records
from .programs import BENCH_SET, OTHERS, Program, named, names
from .report import note_row, print_table
from .shell import BenchError, install_packages
from .trials import Entrant, Track, fixed_corpus, folder_in_memory, our_entrant

# No divisor of the kernel's tick, so that samples do not fall into step with it.
PERIOD_NANOSECONDS = 487_000
STACK_BYTES = 2048
PARTS = [part.value for part in Part]
TABLES = {
    "A campaign, in percent of its CPU time": ["program", "microseconds per run", *PARTS],
    "The fixed corpus, in microseconds per run": ["program", *PARTS],
    "Above the floor, in microseconds per run of the fixed corpus": [
        "program",
        "floor",
        "translated",
        "translated / floor",
        "whole",
        "whole / floor",
    ],
}


@dataclass(frozen=True)
class Recorder:
    """Runs commands under `perf record`, and keeps the last recording."""

    attribution: Attribution
    core: int
    folder: Path

    def around(self, entrant: Entrant) -> Entrant:
        """`entrant`, recorded."""
        # Events that follow a process are reprogrammed at each switch, which would inflate the hand-over.
        event = ["-C", str(self.core), "-e", "cpu-clock", "-c", str(PERIOD_NANOSECONDS)]
        output = [
            "-q",
            "--no-buildid",
            "--no-bpf-event",
            "--synth=no",
            "-m",
            "16M",
            "-o",
            str(self.folder / "data"),
        ]
        tell_pid = ["sh", "-c", 'echo $$ >"$0"; exec "$@"', str(self.folder / "pid")]
        perf = ["perf", "record", *event, f"--call-graph=dwarf,{STACK_BYTES}", *output, "--", *tell_pid]
        return replace(entrant, fuzz=[*perf, *entrant.fuzz], showmap=[*perf, *entrant.showmap])

    def microseconds(self, runs: int) -> dict[Part, float]:
        """The time of each part in the last recording, per run."""
        root = int((self.folder / "pid").read_text())
        counts = self.attribution.split(records(self.folder / "data"), root)
        if not counts[Part.TARGET]:
            raise BenchError("no sample fell in the target's code; raise --seconds")
        return {part: counts[part] * PERIOD_NANOSECONDS / 1000 / runs for part in Part}


def measure(
    program: Program, ptfuzz: Path, recorder: Recorder, options: argparse.Namespace
) -> Iterator[list[str]]:
    """One program's row for each of `TABLES`."""
    track = Track(options.core, options.seconds, options.work / "profile" / program.name)
    soft, none = (
        recorder.around(our_entrant(ptfuzz, program.untouched, "--tracer", tracer, name=tracer))
        for tracer in ("soft", "none")
    )
    campaign = track.campaign(soft, seeds.write(program.name, options.work))
    times = recorder.microseconds(int(campaign.stats["execs_done"]))
    whole = sum(times.values())
    yield [program.name, f"{whole:.1f}", *(f"{100 * time / whole:.1f}" for time in times.values())]

    corpus = fixed_corpus([campaign.queue])
    replay = track.replay(soft, corpus, campaign.rate)
    times = recorder.microseconds(replay.runs)
    yield [program.name, *(f"{time:.1f}" for time in times.values())]

    replay = track.replay(replace(none, has_coverage=False), corpus, replay.rate)
    floor = recorder.microseconds(replay.runs)[Part.TARGET]
    above = [(f"{time:.1f}", f"{time / floor:.2f}x") for time in (times[Part.TARGET], sum(times.values()))]
    yield [program.name, f"{floor:.1f}", *above[0], *above[1]]


def run(arguments: Sequence[str]) -> None:
    """Prints the tables."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench profile",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    choices = names((*BENCH_SET, *OTHERS))
    add_shared_options(parser, choices, "ptfuzz-bench", with_seeds=False, usual=names(BENCH_SET))
    parser.set_defaults(seconds=15)
    options = parser.parse_args(arguments)
    if os.geteuid() != 0:
        raise BenchError("sampling a whole core and its kernel needs privileges; run this as root")
    programs = named(options.programs)
    install_packages(["binutils", "linux-perf", *(program.package for program in programs)])
    ptfuzz = ptfuzz_executable(options)
    keep_off(options.core)
    rows: dict[str, list[list[str]]] = {title: [] for title in TABLES}
    with folder_in_memory() as folder:
        recorder = Recorder(Attribution(ptfuzz), options.core, folder)
        for program in programs:
            for title, row in zip(TABLES, measure(program, ptfuzz, recorder, options), strict=True):
                note_row(TABLES[title], row)
                rows[title].append(row)
    for title, header in TABLES.items():
        print_table(title, header, rows[title])
