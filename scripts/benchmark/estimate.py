"""What a run would cost under Intel PT, added up from the parts that can be measured without it."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .report import note_row, print_table
from .shell import CHECKOUT, note, output_of
from .trials import folder_in_memory

MOST_DECODING_SHARE = 1 / 3
HEADER = ["program", "trace bytes", "run", "perf calls", "decoding", "estimate", "decoding's share"]


@dataclass(frozen=True)
class Estimate:
    """Means over a corpus, as `pt_corpus estimate` prints them."""

    inputs: int
    trace_bytes: int
    run_us: float
    perf_us: float
    decoding_us: float

    @property
    def total_us(self) -> float:
        """The whole run."""
        return self.run_us + self.perf_us + self.decoding_us

    def row(self, program: str) -> list[str]:
        """The parts, their sum and the share of decoding."""
        times = (self.run_us, self.perf_us, self.decoding_us, self.total_us)
        share = self.decoding_us / self.total_us
        remark = "" if share < MOST_DECODING_SHARE else " (over a third)"
        return [program, f"{self.trace_bytes:,}", *(f"{time:,.1f}" for time in times), f"{share:.0%}{remark}"]


def build_estimator() -> Path:
    """Builds the example program that takes the measurements."""
    subprocess.run([CHECKOUT / "scripts/build", "--example", "pt_corpus"], stdout=sys.stderr, check=True)
    return CHECKOUT / "target/release/examples/pt_corpus"


def estimate(estimator: Path, core: int, target: Sequence[str], corpus: Sequence[bytes]) -> Estimate:
    """Measures `target` on `corpus`."""
    note(f"{Path(target[0]).name}: estimating PT on {len(corpus)} files")
    with folder_in_memory() as scratch:
        for index, content in enumerate(corpus):
            (scratch / f"{index:04}").write_bytes(content)
        command = [str(estimator), "estimate", "-i", str(scratch), "--", *target]
        found = Estimate(**json.loads(output_of("env", "LC_ALL=C", "taskset", "-c", str(core), *command)))
    note_row(HEADER, found.row(Path(target[0]).name))
    return found


def print_estimates(estimates: Mapping[str, Estimate]) -> None:
    """Prints the table, and what it leaves out."""
    rows = [each.row(program) for program, each in estimates.items()]
    print_table("Intel PT, an estimate: microseconds per file of one fixed corpus", HEADER, rows)
    print("\nNo PT hardware took part. The run is under `--tracer none`, the perf calls are on software")
    print("events and the traces are emulated. The CPU's own cost of tracing is left out.")
