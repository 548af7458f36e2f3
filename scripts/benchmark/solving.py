"""CPU time to pass each guard of targets/guards.c, and to reach an ELF file and a packet with no seeds."""

import argparse
import re
import subprocess
from collections.abc import Sequence
from pathlib import Path

from .options import add_shared_options, positive, ptfuzz_executable
from .programs import BENCH_SET, Program
from .report import print_table
from .shell import CHECKOUT, install_packages, note, output_of
from .trials import Track, folder_in_memory, read_stats

GUARDS = "guards"
GUARDS_SOURCE = CHECKOUT / "targets/guards.c"
# What each program prints once it has accepted its input.
SIGNS = {
    "readelf": rb"ELF Header:",
    # A packet's line, with no word that it is cut short or wrong.
    "tcpdump": rb"(?im)^\d\d:\d\d:\d\d\.\d+ (?!.*(\[\||invalid|unknown|error)).*, length \d+",
}


def fuzz(track: Track, ptfuzz: Path, scratch: Path, out: str, arguments: Sequence[str]) -> float:
    """The CPU seconds of a repeatable campaign, start-up included."""
    command = [str(ptfuzz), "-s", "1", "-o", str(scratch / out), *arguments]
    return track.run(command, scratch, "solving.log").cpu_seconds


def pass_guards(track: Track, ptfuzz: Path, runs: int) -> list[list[str]]:
    """A row for each guard."""
    rows = []
    with folder_in_memory() as scratch:
        binary, seed = track.results.parent / GUARDS, scratch / "seed"
        binary.parent.mkdir(parents=True, exist_ok=True)
        output_of("cc", "-O2", "-s", str(GUARDS_SOURCE), "-o", str(binary))
        seed.write_text("hello world")
        for guard in re.findall(r"^GUARD\((\w+)\)", GUARDS_SOURCE.read_text(), re.MULTILINE):
            options = ["-i", str(seed), "--until-crash", "-E", str(runs)]
            seconds = fuzz(track, ptfuzz, scratch, guard, [*options, "--", str(binary), "@@", guard])
            stats = read_stats(scratch / guard / "default")
            result = f"{seconds:.2f}" if int(stats["saved_crashes"]) else "not reached"
            rows.append([guard, stats["execs_done"], result])
    return rows


def is_accepted(program: Program, entry: Path) -> bool:
    """Whether the untouched program shows its sign for the entry."""
    # tcpdump may drop its privileges before it opens a file.
    command = [f"/usr/bin/{program.name}", *(word.replace("@@", "/dev/stdin") for word in program.arguments)]
    with entry.open("rb") as file:
        try:
            output = subprocess.run(command, stdin=file, capture_output=True, timeout=5, check=False).stdout
        except subprocess.TimeoutExpired:
            return False
    return re.search(SIGNS[program.name], output) is not None


def start_cold(track: Track, ptfuzz: Path, program: Program, runs: int) -> list[str]:
    """Finds the first entry that the program accepts, and times the same campaign up to there."""
    note(f"{program.name}: {runs} runs with no seeds")
    target = ["--", f"/usr/bin/{program.name}", *program.arguments]
    with folder_in_memory() as scratch:
        fuzz(track, ptfuzz, scratch, "whole", ["-E", str(runs), *target])
        for entry in sorted((scratch / "whole/default/queue").glob("id:*")):
            if (found := re.search(r"execs:(\d+)", entry.name)) and is_accepted(program, entry):
                seconds = fuzz(track, ptfuzz, scratch, "part", ["-E", found[1], *target])
                return [program.name, found[1], f"{seconds:.2f}"]
    return [program.name, str(runs), "not reached"]


def run(arguments: Sequence[str]) -> None:
    """Prints one table."""
    parser = argparse.ArgumentParser(prog="scripts/bench solving", description=__doc__)
    add_shared_options(parser, [GUARDS, *SIGNS], "ptfuzz-bench", with_seeds=False)
    parser.add_argument(
        "--runs", type=positive, default=300_000, help="when to give up (default: %(default)s)"
    )
    options = parser.parse_args(arguments)
    programs = [program for program in BENCH_SET if program.name in options.programs]
    install_packages(["gcc", "libc6-dev", *(program.package for program in programs)])
    ptfuzz = ptfuzz_executable(options)
    track = Track(options.core, options.seconds, options.work / "results/solving")
    rows = pass_guards(track, ptfuzz, options.runs) if GUARDS in options.programs else []
    rows += [start_cold(track, ptfuzz, program, options.runs) for program in programs]
    print_table("Time to the first input that passes", ["target", "runs", "CPU seconds"], rows)
