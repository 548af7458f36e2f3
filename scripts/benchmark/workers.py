"""Measures how speed and memory follow `-j`, on two cores.

Each program is fuzzed once to warm up, and every other campaign resumes a copy of that queue. Speed is runs
per second of wall time, first over the whole session with its start-up, and then over the second half alone.
That is the slope of the run counts in the names of the entries found there, and is left out if they are few.
A campaign slows down as its inputs get deeper, so -j 1 gets twice the time, which takes it as far as -j 2.
Memory is what each further worker adds to the proportional set size, near the end.

A worker starts its target at its first turn, and a crowd's turns last up to 10 s. So only a campaign of over
five minutes shows all of the crowd at work; the table says how many of them have had a turn.
"""

import argparse
import os
import re
import shutil
import statistics
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from . import seeds
from .corpus_tools import pad
from .meter import SAMPLE_SECONDS, Processes, proportional_size
from .options import add_shared_options, positive, ptfuzz_executable
from .programs import BENCH_SET, Program, named, names
from .report import print_as_measured
from .shell import BenchError, failure, install_packages, note, output_of
from .trials import folder_in_memory, read_stats

CROWD = 64
FEW = 6
LEAST_LATE_FINDS = 8
# ptfuzz logs this when the seeds have been run, and -V counts from then.
SIGN_OF_START = b" in the corpus, "
PARTS = {
    "pair": ["runs/s at -j 1", "-j 2 / -j 1", "second half"],
    "crowd": [f"-j {CROWD} / -j 2", "second half", "had a turn", f"timeouts per million, -j 2 and {CROWD}"],
    "memory": ["MB per worker (with targets)", "with the large corpus"],
}

Cell = str | float
"""Text, or a ratio of which the table gives the median."""


@dataclass(frozen=True)
class Census:
    """A campaign's processes near its end."""

    own_memory: int
    all_memory: int
    """The proportional set size of ptfuzz's processes, and that with the targets'."""
    started_workers: int
    """How many of several have a target."""


@dataclass(frozen=True)
class Outcome:
    """One campaign."""

    stats: dict[str, str]
    runs: int
    late_rate: float | None
    census: Census

    @property
    def rate(self) -> float:
        """Runs per second of the whole session."""
        return float(self.stats["execs_per_sec"])


def executable_of(pid: int) -> Path | None:
    """None if the process has gone."""
    try:
        return Path(f"/proc/{pid}/exe").readlink()
    except OSError:
        return None


def late_rate(finds: Sequence[Path], seconds: int) -> float | None:
    """Runs per second in the last half of a campaign of that length, by the labels of its finds."""
    labels = (re.search(r"time:(\d+),execs:(\d+)", entry.name) for entry in finds)
    points = sorted((int(label[1]) / 1000, int(label[2])) for label in labels if label)
    late = [(moment, runs) for moment, runs in points if moment >= points[-1][0] - seconds / 2]
    if len(late) < LEAST_LATE_FINDS or late[-1][0] - late[0][0] < seconds / 4:
        return None
    return statistics.linear_regression([moment for moment, _ in late], [runs for _, runs in late]).slope


@dataclass(frozen=True)
class Rig:
    """One program's campaigns."""

    ptfuzz: Path
    program: Program
    cores: str
    seconds: int
    log: Path

    def command(self, workers: int, seconds: int, source: str, out: Path) -> list[str]:
        """The command of one campaign."""
        note(f"{self.program.name}: -j {workers} for {seconds} s")
        options = ["-j", str(workers), "-V", str(seconds), "-i", source, "-o", str(out)]
        return ["taskset", "-c", self.cores, str(self.ptfuzz), *options, "--", *self.program.untouched]

    def take_census(self, campaign: subprocess.Popen[bytes]) -> Census:
        """Looks at the processes only once, since looking takes time from them."""
        while campaign.poll() is None and SIGN_OF_START not in self.log.read_bytes():
            time.sleep(SAMPLE_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            campaign.wait(0.8 * self.seconds)
            raise failure("A campaign ended early, so measuring it", self.log)
        processes = Processes()
        sizes = {pid: proportional_size(pid) for pid in processes.tree(campaign.pid)}
        own = sum(size for pid, size in sizes.items() if executable_of(pid) == self.ptfuzz)
        started = sum(bool(processes.children[pid]) for pid in processes.children[campaign.pid])
        return Census(own, sum(sizes.values()), started)

    def resume(self, workers: int, earlier: Path) -> Outcome:
        """Fuzzes a copy of an output folder."""
        with folder_in_memory() as scratch, self.log.open("w") as sink:
            instance = shutil.copytree(earlier, scratch / "out") / "default"
            known, earlier_runs = set(instance.glob("queue/id:*")), int(read_stats(instance)["execs_done"])
            command = self.command(workers, self.seconds, "-", instance.parent)
            with subprocess.Popen(command, stdout=sink, stderr=sink) as campaign:
                census = self.take_census(campaign)
            if campaign.returncode != 0:
                raise failure(f"`{' '.join(command)}`", self.log)
            stats, finds = read_stats(instance), list(set(instance.glob("queue/id:*")) - known)
        outcome = Outcome(
            stats, int(stats["execs_done"]) - earlier_runs, late_rate(finds, self.seconds), census
        )
        note(f"{self.program.name}: -j {workers} made {outcome.rate:,.0f} runs a second")
        return outcome


def speed_ups(fewer: Outcome, more: Outcome) -> list[Cell]:
    """Over the whole session, and over its second half."""
    return [
        more.rate / fewer.rate,
        more.late_rate / fewer.late_rate if more.late_rate and fewer.late_rate else "",
    ]


def added_memory(fewer: Census, more: Census) -> str:
    """What each further worker takes, of those that have started."""
    added = (more.started_workers - fewer.started_workers) * 1e6
    if added <= 0:
        return "too few started"
    own, total = (more.own_memory - fewer.own_memory) / added, (more.all_memory - fewer.all_memory) / added
    return f"{own:.1f} ({total:.1f})"


def timeouts(outcome: Outcome) -> str:
    """Per million runs."""
    return f"{1e6 * int(outcome.stats['total_tmout']) / outcome.runs:.1f}"


def enlarge(out: Path, entries: int) -> None:
    """Pads the queue of an output folder."""
    queue = [path.read_bytes() for path in sorted(out.glob("default/queue/id:*"))]
    for number, content in enumerate(pad(queue, entries)[len(queue) :], len(queue)):
        (out / f"default/queue/id:{number:06},time:0,execs:0,orig:padding").write_bytes(content)


def measure(rig: Rig, options: argparse.Namespace) -> list[Cell]:
    """One program's cells, in the order of `PARTS`."""
    cells: list[Cell] = []
    with folder_in_memory() as scratch:
        warm = scratch / "warm"
        output_of(*rig.command(2, options.warm_up, str(seeds.write(rig.program.name, options.work)), warm))
        two = cache(lambda: rig.resume(2, warm))
        if "pair" in options.parts:
            one = replace(rig, seconds=2 * rig.seconds).resume(1, warm)
            cells += [f"{one.rate:,.0f}", *speed_ups(one, two())]
        if "crowd" in options.parts:
            crowd = rig.resume(CROWD, warm)
            health = [str(crowd.census.started_workers), f"{timeouts(two())}, {timeouts(crowd)}"]
            cells += [*speed_ups(two(), crowd), *health]
        if "memory" in options.parts:
            cells.append(added_memory(two().census, rig.resume(FEW, warm).census))
            enlarge(warm, options.entries)
            cells.append(added_memory(rig.resume(2, warm).census, rig.resume(FEW, warm).census))
    return cells


def rows(rigs: Sequence[Rig], options: argparse.Namespace) -> Iterator[list[str]]:
    """A row for each program, and the medians of the ratios."""
    table = []
    for rig in rigs:
        table.append(measure(rig, options))
        yield [rig.program.name, *(cell if isinstance(cell, str) else f"{cell:.2f}" for cell in table[-1])]
    columns = ([cell for cell in column if isinstance(cell, float)] for column in zip(*table, strict=True))
    yield ["median", *(f"{statistics.median(ratios):.2f}" if ratios else "" for ratios in columns)]


def run(arguments: Sequence[str]) -> None:
    """Prints one table."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench workers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add_shared_options(parser, names(BENCH_SET), "ptfuzz-bench", with_seeds=False)
    parser.set_defaults(seconds=8)
    add = parser.add_argument
    about = f"pair is -j 1 and 2, crowd is -j 2 and {CROWD}, memory is -j 2 and {FEW}, also on a large corpus"
    add("--parts", nargs="+", choices=PARTS, default=PARTS, help=f"{about} (default: all)")
    add("--entries", type=positive, default=20_000, help="of the large corpus (default: %(default)s)")
    add("--warm-up", type=positive, default=3, metavar="SECONDS", help="(default: %(default)s)")
    options = parser.parse_args(arguments)
    others = sorted(os.sched_getaffinity(0) - {options.core})
    if not others:
        raise BenchError("this needs two cores")
    programs = named(options.programs)
    install_packages([program.package for program in programs])
    ptfuzz, cores = ptfuzz_executable(options).resolve(), f"{others[0]},{options.core}"
    options.work.mkdir(parents=True, exist_ok=True)
    rigs = [Rig(ptfuzz, each, cores, options.seconds, options.work / "workers.log") for each in programs]
    header = ["program", *(column for part in PARTS if part in options.parts for column in PARTS[part])]
    print_as_measured(f"Workers on two cores, {options.seconds} s each", header, rows(rigs, options))
