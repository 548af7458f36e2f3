"""CPU time to pass each guard of targets/guards.c, and to reach an ELF file and a packet with no seeds.

Each campaign is repeatable, and its time includes start-up. One with no seeds is watched from outside: the
untouched program is run on each new entry of its queue, and the first that it accepts ends the campaign.
"""

import argparse
import re
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from .meter import keep_off
from .options import add_shared_options, positive, ptfuzz_executable
from .programs import Program, named
from .report import print_as_measured
from .shell import CHECKOUT, install_packages, note, output_of, with_input
from .trials import Track, folder_in_memory, read_stats

GUARDS = "guards"
GUARDS_SOURCE = CHECKOUT / "targets/guards.c"
# What each program prints once it has accepted its input.
SIGNS = {
    "readelf": rb"ELF Header:",
    # A packet's line, with no word that it is cut short or wrong.
    "tcpdump": rb"(?im)^\d\d:\d\d:\d\d\.\d+ (?!.*(\[\||invalid|unknown|error)).*, length \d+",
}

# A seed makes a campaign with a time limit repeatable only if it has a limit on runs too.
ENDLESS_RUNS = 10**12


def pass_guards(track: Track, ptfuzz: Path, runs: int) -> Iterator[list[str]]:
    """A row for each guard."""
    with folder_in_memory() as scratch:
        binary, seed = track.results.parent / GUARDS, scratch / "seed"
        binary.parent.mkdir(parents=True, exist_ok=True)
        output_of("cc", "-O2", "-s", str(GUARDS_SOURCE), "-o", str(binary))
        seed.write_text("hello world")
        for guard in re.findall(r"^GUARD\((\w+)\)", GUARDS_SOURCE.read_text(), re.MULTILINE):
            options = [
                "-s",
                "1",
                "-E",
                str(runs),
                "--until-crash",
                "-i",
                str(seed),
                "-o",
                str(scratch / guard),
            ]
            usage = track.run([str(ptfuzz), *options, "--", str(binary), "@@", guard], scratch, "solving.log")
            stats = read_stats(scratch / guard / "default")
            result = f"{usage.cpu_seconds:.2f}" if int(stats["saved_crashes"]) else "not reached"
            yield [guard, stats["execs_done"], result]


def is_accepted(program: Program, entry: Path) -> bool:
    """Whether the untouched program shows its sign for the entry."""
    # tcpdump may drop its privileges before it opens a file.
    command = with_input(program.untouched, Path("/dev/stdin"))
    with entry.open("rb") as file:
        try:
            output = subprocess.run(command, stdin=file, capture_output=True, timeout=5, check=False).stdout
        except subprocess.TimeoutExpired:
            return False
    return re.search(SIGNS[program.name], output) is not None


@dataclass
class Lookout:
    """Watches a queue for the first entry that a program accepts."""

    program: Program
    queue: Path
    seen: set[Path] = field(default_factory=set)
    found: list[str] | None = None
    """The runs before that entry, and the campaign's CPU seconds when it was first seen."""

    def look(self, cpu_seconds: float) -> bool:
        """Tries the new entries, and says whether there has been one."""
        for entry in sorted(set(self.queue.glob("id:*")) - self.seen):
            self.seen.add(entry)
            if (
                not self.found
                and (runs := re.search(r"execs:(\d+)", entry.name))
                and is_accepted(self.program, entry)
            ):
                self.found = [runs[1], f"{cpu_seconds:.1f}"]
        return self.found is not None


def start_cold(track: Track, ptfuzz: Path, program: Program) -> list[str]:
    """The row of a campaign with no seeds."""
    note(f"{program.name}: up to {track.seconds} s with no seeds")
    with folder_in_memory() as scratch:
        lookout = Lookout(program, scratch / "out/default/queue")
        options = ["-s", "1", "-E", str(ENDLESS_RUNS), "-V", str(track.seconds), "-o", str(scratch / "out")]
        command = [str(ptfuzz), *options, "--", *program.untouched]
        lookout.look(track.run(command, scratch, "solving.log", until=lookout.look).cpu_seconds)
        runs = read_stats(lookout.queue.parent)["execs_done"]
    return [program.name, *(lookout.found or [runs, "not reached"])]


def run(arguments: Sequence[str]) -> None:
    """Prints one table."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench solving",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_shared_options(parser, [GUARDS, *SIGNS], "ptfuzz-bench", with_seeds=False)
    parser.set_defaults(seconds=300)
    about = "when to give up on a guard (default: %(default)s)"
    parser.add_argument("--runs", type=positive, default=300_000, help=about)
    options = parser.parse_args(arguments)
    programs = named(options.programs)
    install_packages(["gcc", "libc6-dev", *(program.package for program in programs)])
    ptfuzz = ptfuzz_executable(options)
    keep_off(options.core)
    track = Track(options.core, options.seconds, options.work / "results/solving")
    rows = chain(
        pass_guards(track, ptfuzz, options.runs) if GUARDS in options.programs else [],
        (start_cold(track, ptfuzz, program) for program in programs),
    )
    print_as_measured("Time to the first input that passes", ["target", "runs", "CPU seconds"], rows)
