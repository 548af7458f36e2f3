"""The figures of repeated trials, and how two sets of them compare."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from .trial import Result


@dataclass(frozen=True)
class Series:
    """The finished trials of one fuzzer on one program; at least one."""

    results: Sequence[Result]

    @property
    def finals(self) -> list[int]:
        """Each trial's branches at the end."""
        return [result.coverage.branches[-1] for result in self.results]

    @property
    def branches(self) -> float:
        """The median of those."""
        return statistics.median(self.finals)

    @property
    def files(self) -> float:
        """The median size of the queue."""
        return statistics.median(result.coverage.files for result in self.results)

    @property
    def starved(self) -> bool:
        """Whether any trial was."""
        return any(result.starved for result in self.results)

    def beats(self, other: "Series") -> bool:
        """Whether the worst trial here is above the best there. Overlapping ranges are ties."""
        return min(self.finals) > max(other.finals)

    def times_to_reach(self, branches: float) -> list[float]:
        """Each trial's first judged moment with that many branches, or infinity."""
        curves = (zip(each.coverage.moments, each.coverage.branches, strict=True) for each in self.results)
        return [next((at for at, covered in curve if covered >= branches), math.inf) for curve in curves]


def verdict(series: Series, baseline: Series) -> str:
    """How `series` ends beside `baseline`."""
    if series.starved or baseline.starved:
        return "starved"
    if series.beats(baseline):
        return "ahead"
    return "behind" if baseline.beats(series) else "tie"
