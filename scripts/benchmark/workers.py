"""Measures how speed and memory follow `-j`, on two cores. Every campaign resumes the same queue."""

import argparse
import os
import shutil
import statistics
import subprocess
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from . import seeds
from .corpus_tools import pad
from .meter import proportional_size, tree_ticks
from .options import add_shared_options, positive, ptfuzz_executable
from .programs import BENCH_SET, Program
from .report import print_table
from .shell import BenchError, failure, install_packages, note
from .trials import folder_in_memory, read_stats

CROWD = 64
FEW = 6
SAMPLE_SECONDS = 1


@dataclass(frozen=True)
class Outcome:
    """One campaign."""

    rate: float
    """Runs per second of wall time over the whole of -V."""
    late_rate: float
    """The same over its second half, when every worker has started and translated."""
    own_memory: int
    all_memory: int
    """The proportional set size of ptfuzz's processes near the end, and that with the targets'."""
    busy_workers: int
    """How many used the CPU in the second half."""
    stats: dict[str, str]


def name_of(pid: int) -> str:
    """The file name of a process's executable; empty if it has gone."""
    try:
        return Path(f"/proc/{pid}/exe").readlink().name
    except OSError:
        return ""


@dataclass(frozen=True)
class Rig:
    """One program's campaigns."""

    ptfuzz: Path
    program: Program
    cores: str
    seconds: int
    log: Path

    def fuzz(self, workers: int, source: str, out: Path) -> Outcome:
        """Runs one campaign to its end."""
        note(f"{self.program.name}: -j {workers} for {self.seconds} s")
        options = ["-j", str(workers), "-V", str(self.seconds), "-i", source, "-o", str(out)]
        target = [f"/usr/bin/{self.program.name}", *self.program.arguments]
        command = ["taskset", "-c", self.cores, str(self.ptfuzz), *options, "--", *target]
        figures = out / "default/fuzzer_stats"
        figures.unlink(missing_ok=True)
        runs: dict[float, int] = {}
        halfway: dict[int, int] = {}
        memory, busy, fuzzing_since = (0, 0), 0, None
        with self.log.open("w") as sink, subprocess.Popen(command, stdout=sink, stderr=sink) as child:
            while child.poll() is None:
                time.sleep(SAMPLE_SECONDS)
                if not figures.exists():
                    continue
                written, stats = figures.stat().st_mtime, read_stats(figures.parent)
                # Figures that come before the first turn are those of the dry run.
                if stats["pending_total"] == stats["corpus_count"] or written != figures.stat().st_mtime:
                    continue
                runs[written] = int(stats["execs_done"])
                fuzzing_since = fuzzing_since or written
                progress = (time.time() - fuzzing_since) / self.seconds
                if progress > 0.3 and not halfway:
                    halfway = tree_ticks(child.pid)
                elif progress > 0.6 and not busy:
                    tree = tree_ticks(child.pid)
                    own = [pid for pid in tree if name_of(pid) == self.ptfuzz.name]
                    memory = sum(map(proportional_size, own)), sum(map(proportional_size, tree))
                    listed = Path(f"/proc/{child.pid}/task/{child.pid}/children").read_text().split()
                    staff = [int(pid) for pid in listed] if workers > 1 else [child.pid]
                    busy = sum(tree.get(pid, 0) > halfway.get(pid, 0) for pid in staff)
        if child.returncode != 0:
            raise failure(f"`{' '.join(command)}`", self.log)
        stats, ended = read_stats(figures.parent), figures.stat().st_mtime
        earlier = [moment for moment in runs if moment < ended - 1]
        if not earlier or not busy:
            raise BenchError("the campaign was too short to measure; raise --seconds")
        middle = min(earlier, key=lambda moment: abs(ended - self.seconds / 2 - moment))
        total = int(stats["execs_done"])
        late_rate = (total - runs[middle]) / (ended - middle)
        return Outcome(float(stats["execs_per_sec"]), late_rate, *memory, busy, stats)

    def resume(self, workers: int, earlier: Path) -> Outcome:
        """Fuzzes a copy of an output folder."""
        with folder_in_memory() as scratch:
            return self.fuzz(workers, "-", shutil.copytree(earlier, scratch / "out"))


def added_memory(fewer: Outcome, more: Outcome) -> str:
    """What each further worker takes."""
    added = (int(more.stats["workers"]) - int(fewer.stats["workers"])) * 1e6
    own, total = (more.own_memory - fewer.own_memory) / added, (more.all_memory - fewer.all_memory) / added
    return f"{own:.1f} ({total:.1f})"


def timeouts(outcome: Outcome) -> str:
    """Per million runs."""
    return f"{1e6 * int(outcome.stats['total_tmout']) / int(outcome.stats['execs_done']):.1f}"


def measure(rig: Rig, options: argparse.Namespace) -> tuple[list[float], list[str]]:
    """One program's ratios, and the rest of its row."""
    with folder_in_memory() as scratch:
        first, large = scratch / "first", scratch / "large"
        rig.fuzz(2, str(seeds.write(rig.program.name, options.work)), first)
        one, two, crowd = (rig.resume(workers, first) for workers in (1, 2, CROWD))
        shutil.copytree(first, large, ignore=shutil.ignore_patterns("id:*"))
        queue = [path.read_bytes() for path in sorted(first.glob("default/queue/id:*"))]
        for number, content in enumerate(pad(queue, options.entries)):
            (large / f"default/queue/id:{number:06},time:0,execs:0,orig:padding").write_bytes(content)
        with_large = added_memory(rig.resume(2, large), rig.resume(FEW, large))
    ratios = [two.rate / one.rate, crowd.rate / two.rate, crowd.late_rate / two.late_rate]
    rest = [
        str(crowd.busy_workers),
        f"{timeouts(two)}, {timeouts(crowd)}",
        added_memory(two, crowd),
        with_large,
    ]
    return ratios, [f"{one.rate:.0f}", *rest]


def measure_pair(rig: Rig, options: argparse.Namespace) -> list[str]:
    """One program's row for -j 1 and -j 2 alone."""
    with folder_in_memory() as scratch:
        rig.fuzz(2, str(seeds.write(rig.program.name, options.work)), scratch / "first")
        one, two = (rig.resume(workers, scratch / "first") for workers in (1, 2))
    ratios = (two.rate / one.rate, two.late_rate / one.late_rate)
    return [rig.program.name, f"{one.rate:.0f}", f"{two.rate:.0f}", *(f"{ratio:.2f}" for ratio in ratios)]


def run(arguments: Sequence[str]) -> None:
    """Prints a row for each program."""
    parser = argparse.ArgumentParser(prog="scripts/bench workers", description=__doc__)
    add_shared_options(parser, [program.name for program in BENCH_SET], "ptfuzz-bench", with_seeds=False)
    parser.add_argument(
        "--entries", type=positive, default=20_000, help="of the large corpus (default: %(default)s)"
    )
    parser.add_argument("--pair", action="store_true", help="compare only -j 2 with -j 1")
    options = parser.parse_args(arguments)
    others = sorted(os.sched_getaffinity(0) - {options.core})
    if not others:
        raise BenchError("this needs two cores")
    programs = [program for program in BENCH_SET if program.name in options.programs]
    install_packages([program.package for program in programs])
    ptfuzz, cores = ptfuzz_executable(options), f"{others[0]},{options.core}"
    options.work.mkdir(parents=True, exist_ok=True)
    rigs = [Rig(ptfuzz, each, cores, options.seconds, options.work / "workers.log") for each in programs]
    if options.pair:
        header = ["program", "runs/s at -j 1", "at -j 2", "-j 2 / -j 1", "in the second half"]
        print_table(f"Two workers, {options.seconds} s", header, [measure_pair(rig, options) for rig in rigs])
        return
    results = {rig.program.name: measure(rig, options) for rig in rigs}
    rows = [[name, *(f"{ratio:.2f}" for ratio in ratios), *rest] for name, (ratios, rest) in results.items()]
    medians = [
        statistics.median(column) for column in zip(*(ratios for ratios, _ in results.values()), strict=True)
    ]
    rows.append(["median", *(f"{median:.2f}" for median in medians), *[""] * 5])
    speed = ["-j 2 / -j 1", f"-j {CROWD} / -j 2", "in the second half", "runs/s at -j 1"]
    health = ["workers busy", f"timeouts per million, -j 2 and {CROWD}"]
    memory = ["MB per worker (with targets)", f"with {options.entries} entries"]
    print_table(
        f"Workers on two cores, {options.seconds} s each", ["program", *speed, *health, *memory], rows
    )
