"""Compares `ptfuzz cmin` and `ptfuzz tmin` with AFL++'s tools on the instrumented builds."""

import argparse
import random
import shutil
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from . import seeds
from .instrument import instrumented
from .options import add_shared_options, positive, ptfuzz_executable
from .programs import BENCH_SET, Program, named, names
from .report import note_row, print_table
from .shell import install_packages, note
from .trials import Track, folder_in_memory, our_entrant

TIME_LIMIT = ("-t", "1000")


@dataclass(frozen=True)
class Result:
    """What one tool used and left."""

    cpu_seconds: float
    size: int
    """Files for cmin, bytes for tmin."""


@dataclass(frozen=True)
class Duel:
    """One program, and the two sides' commands for it."""

    track: Track
    ptfuzz: Path
    program: Program
    rebuilt: Path

    def run(self, tool: str, options: Sequence[str], scratch: Path, *, ours: bool) -> float:
        """The CPU seconds of `ptfuzz TOOL` or `afl-TOOL`."""
        name = [str(self.ptfuzz), tool] if ours else [f"afl-{tool}"]
        target = self.program.untouched if ours else [str(self.rebuilt), *self.program.arguments]
        log = f"{'ptfuzz' if ours else 'afl'}-{tool}.log"
        command = [*name, *TIME_LIMIT, *options, "--", *target]
        # One file that crashes or times out decides the status of showmap.
        statuses = (0, 1, 2) if tool == "showmap" else (0,)
        return self.track.run(command, scratch, log, good_statuses=statuses).cpu_seconds

    def lost_edges(self, kept: str, scratch: Path, *, ours: bool) -> int:
        """How many edges of one side's own build the corpus has, and the folder `kept` has not."""
        edges = []
        for folder in ("corpus", kept):
            self.run("showmap", ["-q", "-C", "-e", "-i", folder, "-o", "edges"], scratch, ours=ours)
            edges.append(set((scratch / "edges").read_text().splitlines()))
            (scratch / "edges").unlink()
        return len(edges[0] - edges[1])


def pad(queue: Sequence[bytes], files: int) -> list[bytes]:
    """`files` inputs: the queue, and then its entries with a few bytes changed, as in a collected corpus."""
    chooser = random.Random(0)
    corpus = chooser.sample(queue, min(len(queue), files))
    while len(corpus) < files:
        variant = bytearray(chooser.choice(queue))
        for _ in range(chooser.randint(1, 4)):
            variant[chooser.randrange(len(variant))] = chooser.randrange(256)
        corpus.append(bytes(variant))
    return corpus


def compare_cmin(duel: Duel, corpus: Sequence[bytes]) -> tuple[Result, Result, str]:
    """Our result, AFL's, and the edges that each has lost, also with our -e."""
    with folder_in_memory() as scratch:
        (scratch / "corpus").mkdir()
        for index, content in enumerate(corpus):
            (scratch / "corpus" / f"{index:06}").write_bytes(content)
        results = []
        for kept in ("ours", "theirs"):
            seconds = duel.run("cmin", ["-i", "corpus", "-o", kept], scratch, ours=kept == "ours")
            results.append(Result(seconds, len(list((scratch / kept).iterdir()))))
        duel.run("cmin", ["-e", "-i", "corpus", "-o", "plain"], scratch, ours=True)
        lost = [duel.lost_edges(kept, scratch, ours=kept != "theirs") for kept in ("ours", "theirs", "plain")]
        plain = len(list((scratch / "plain").iterdir()))
    return results[0], results[1], f"{lost[0]}, {lost[1]}; {plain} files, {lost[2]} lost"


def compare_tmin(duel: Duel, inputs: Sequence[bytes]) -> tuple[Result, Result, str]:
    """Our sums over `inputs`, AFL's, and the bytes before."""
    results = []
    with folder_in_memory() as scratch:
        for ours in (True, False):
            seconds, size = 0.0, 0
            for content in inputs:
                (scratch / "large").write_bytes(content)
                seconds += duel.run("tmin", ["-i", "large", "-o", "small"], scratch, ours=ours)
                size += (scratch / "small").stat().st_size
                (scratch / "small").unlink()
            results.append(Result(seconds, size))
    return results[0], results[1], str(sum(map(len, inputs)))


@dataclass
class Scores:
    """One tool's table."""

    title: str
    unit: str
    extra: str
    rows: list[list[str]] = field(default_factory=list)
    ratios: list[float] = field(default_factory=list)

    def header(self) -> list[str]:
        """The columns."""
        sizes = [f"ptfuzz, {self.unit}", f"AFL++, {self.unit}"]
        return ["program", "ptfuzz, CPU s", "AFL++, CPU s", "faster", *sizes, self.extra]

    def add(self, program: str, ours: Result, theirs: Result, remark: str) -> None:
        """Notes a row, and keeps it."""
        self.ratios.append(theirs.cpu_seconds / ours.cpu_seconds)
        times = [f"{ours.cpu_seconds:.2f}", f"{theirs.cpu_seconds:.2f}", f"{self.ratios[-1]:.1f}x"]
        self.rows.append([program, *times, str(ours.size), str(theirs.size), remark])
        note_row(self.header(), self.rows[-1])

    def print(self) -> None:
        """Prints the rows, with the median of the ratios."""
        median = ["median", "", "", f"{statistics.median(self.ratios):.1f}x", "", "", ""]
        print_table(self.title, self.header(), [*self.rows, median])


def run(arguments: Sequence[str]) -> None:
    """Fuzzes each program for a corpus, then has both sides shrink it and some of its files."""
    parser = argparse.ArgumentParser(prog="scripts/bench corpus-tools", description=__doc__)
    add_shared_options(parser, names(BENCH_SET), "ptfuzz-bench", with_seeds=False)
    parser.set_defaults(seconds=10)
    parser.add_argument("--files", type=positive, default=10_000, help="for cmin (default: %(default)s)")
    parser.add_argument("--inputs", type=positive, default=5, help="for tmin (default: %(default)s)")
    options = parser.parse_args(arguments)
    programs = named(options.programs)
    install_packages(["afl++", *(program.package for program in programs)])
    ptfuzz = ptfuzz_executable(options)
    cmin = Scores(f"cmin on {options.files} files", "files", "edges lost by each; ptfuzz -e")
    tmin = Scores(f"tmin on {options.inputs} inputs, keeping their coverage", "bytes", "bytes before")
    for program in programs:
        track = Track(options.core, options.seconds, options.work / "corpus-tools" / program.name)
        duel = Duel(track, ptfuzz, program, instrumented(program, options.work))
        entrant = our_entrant(ptfuzz, program.untouched)
        folder = track.campaign(entrant, seeds.write(program.name, options.work)).queue
        queue = [path.read_bytes() for path in sorted(folder.glob("id:*"))]
        shutil.rmtree(folder.parent)
        note(f"{program.name}: cmin and tmin")
        cmin.add(program.name, *compare_cmin(duel, pad(queue, options.files)))
        tmin.add(program.name, *compare_tmin(duel, pad(queue, options.inputs)))
    cmin.print()
    tmin.print()
