"""The neutral measure: the branches that a queue covers in an llvm-cov build, over time."""

import bisect
import json
import re
import shutil
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..shell import BenchError, output_of
from ..trials import folder_in_memory
from .confine import confined

# Close together early on, where a faster search passes a slower one's final result.
MOMENTS_IN_PERCENT = (0, 0.5, 1, 2, 3, 5, 7, 10, 13, 16, 20, 25, 33, 40, 50, 65, 80, 100)
FOUND_AT = re.compile(r",time:(\d+)")


@dataclass(frozen=True)
class Coverage:
    """What the files found by each moment cover."""

    moments: Sequence[float]
    """In seconds."""
    branches: Sequence[int]
    files: int
    lost_files: int
    """Those that crashed or hung the judge's build, and so count for nothing."""


def split_by_moment(files: Iterable[Path], moments: Sequence[float]) -> list[list[Path]]:
    """For each moment, the files found since the one before. Those after the last are left out."""
    slices: list[list[Path]] = [[] for _ in moments]
    for path in files:
        found_at = FOUND_AT.search(path.name)
        if not found_at:
            raise BenchError(f"the name of {path} does not say when it was found")
        index = bisect.bisect_left(moments, int(found_at[1]) / 1000)
        if index < len(slices):
            slices[index].append(path)
    return slices


def judge(target: Sequence[str], queue: Path, seconds: int, core: int) -> Coverage:
    """Runs each file of `queue` once through `target`, an llvm-cov build with its arguments."""
    moments = [seconds * percent / 100 for percent in MOMENTS_IN_PERCENT]
    slices = split_by_moment(queue.glob("id:*"), moments)
    pinned = ("taskset", "-c", str(core))
    branches, covered, lost = [], 0, 0
    with folder_in_memory() as scratch:
        scratch.chmod(0o777)
        for files in slices:
            if files:
                lost += replay(files, target, scratch, pinned)
                covered = covered_branches(target[0], scratch, pinned)
            branches.append(covered)
    if not covered:
        raise BenchError(f"the queue covers nothing in {target[0]}")
    return Coverage(moments, branches, sum(map(len, slices)), lost)


def replay(files: Sequence[Path], target: Sequence[str], scratch: Path, pinned: Sequence[str]) -> int:
    """Adds the runs of `files` to the profile in `scratch`, and returns how many were lost."""
    inputs = scratch / "inputs"
    inputs.mkdir(exist_ok=True)
    for path in files:
        shutil.copyfile(path, inputs / path.name)
    # With %m, each run adds its counters to one file.
    env = ("env", "-i", "LC_ALL=C", f"LLVM_PROFILE_FILE={scratch}/%m.profraw")
    script = (sys.executable, "-I", str(Path(__file__).with_name("replay.py")))
    return int(output_of(*pinned, *confined(scratch), *env, *script, inputs.name, *target))


def covered_branches(binary: str, scratch: Path, pinned: Sequence[str]) -> int:
    """The number of branch directions that the profile in `scratch` has seen taken."""
    merged = str(scratch / "merged.profdata")
    output_of(
        *pinned, "llvm-profdata", "merge", "-sparse", "-o", merged, *map(str, scratch.glob("*.profraw"))
    )
    summary = output_of(*pinned, "llvm-cov", "export", "-summary-only", "-instr-profile", merged, binary)
    return int(json.loads(summary)["data"][0]["totals"]["branches"]["covered"])
