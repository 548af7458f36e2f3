"""Runs ptfuzz in a scratch folder, and prints each row of a table as soon as it is known."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ..meter import measure

GROWTH = 10
NOISE = 1.3
"""Growth counts as faster than the input's only beyond this factor."""


@dataclass(frozen=True)
class Cost:
    """What one command took."""

    cpu_seconds: float
    peak_bytes: int
    """The resident size of its largest process."""


@dataclass(frozen=True)
class Rig:
    """Where and how ptfuzz is run."""

    ptfuzz: Path
    core: int
    folder: Path
    """The working directory, which also holds the cache of tables and the last command's `log`."""
    sample: Path
    """A build of `targets/crossroads.c`."""

    def environment(self) -> dict[str, str]:
        """Nothing of the user's that would change what ptfuzz does."""
        return {"PATH": os.environ["PATH"], "XDG_CACHE_HOME": str(self.folder / ".cache")}

    def run(self, *arguments: str) -> Cost:
        """Runs a command that has to succeed."""
        peak = self.folder / "peak"
        # A child of this process would inherit its peak.
        command = ["time", "-f", "%M", "-o", str(peak), str(self.ptfuzz), *arguments]
        usage = measure(command, self.core, self.environment(), self.folder, self.folder / "log")
        return Cost(usage.cpu_seconds, int(peak.read_text()) << 10)

    def target(self, way: str) -> list[str]:
        """The end of a command line that gives the sample its input by `file`, `stdin` or `socket`."""
        if way == "socket":
            return ["--listen", "tcp:8000", "--", str(self.sample), "tcp", "8000"]
        return ["--", str(self.sample), *["@@"] * (way == "file")]


class Table:
    """A Markdown table whose columns are as wide as their headings."""

    def __init__(self, title: str, headings: Sequence[str]) -> None:
        self.widths = list(map(len, headings))
        print(f"\n### {title}\n")
        self.add(headings)
        self.add(["-" * width for width in self.widths])

    def add(self, cells: Sequence[str]) -> None:
        """Prints one row."""
        padded = (cell.ljust(width) for cell, width in zip(cells, self.widths, strict=True))
        print(f"| {' | '.join(padded)} |", flush=True)


class Pair:
    """Two rigs, whose inputs are of a usual size and a larger one."""

    def __init__(self, title: str, unit: str, rigs: Sequence[Rig], sizes: Sequence[int]) -> None:
        self.rigs, self.growth = rigs, sizes[1] / sizes[0]
        self.table = Table(
            f"{title}: {sizes[0]:,} and {sizes[1]:,} {unit} ({self.growth:.1f}x)",
            ["command".ljust(30), "CPU s, usual", "large", "growth", "peak MB, usual", "large", "growth"],
        )

    def time(self, name: str, *arguments: str, ends: Sequence[Sequence[str]] = ((), ())) -> None:
        """Runs a command on both rigs, each with its own end. Growth beyond the input's gets a `!`."""
        usual, large = (rig.run(*arguments, *end) for rig, end in zip(self.rigs, ends, strict=True))

        def cells(first: float, second: float, decimals: int) -> list[str]:
            mark = "!" if second / first > self.growth * NOISE else ""
            return [f"{first:.{decimals}f}", f"{second:.{decimals}f}", f"{second / first:.1f}x{mark}"]

        memory = cells(usual.peak_bytes / 1e6, large.peak_bytes / 1e6, 0)
        self.table.add([name, *cells(usual.cpu_seconds, large.cpu_seconds, 2), *memory])
