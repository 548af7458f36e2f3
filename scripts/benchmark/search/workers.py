"""Runs trials side by side, each on a core of its own."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from multiprocessing.sharedctypes import Synchronized

from ..shell import BenchError, note
from .trial import Trial


def exit_on_termination() -> None:
    """Makes SIGTERM unwind the stack, which ends child processes and removes temporary folders."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


def claim(trials: Sequence[Trial], claimed: "Synchronized[int]") -> Iterator[Trial]:
    """Those of `trials` that no other worker takes first."""
    while True:
        with claimed.get_lock():
            index = claimed.value
            claimed.value += 1
        if index >= len(trials):
            return
        yield trials[index]


def work_through(trials: Sequence[Trial], claimed: "Synchronized[int]", core: int, spare: set[int]) -> None:
    """Runs trials until none is left. Exits with 1 if any failed."""
    exit_on_termination()
    # Ctrl-C reaches the parent too, which then ends its workers.
    signal.signal(signal.SIGINT, lambda *_: None)
    # The sampling happens in this process, which stays off the measured cores if it can.
    os.sched_setaffinity(0, spare or {core})
    failed = False
    for trial in claim(trials, claimed):
        try:
            result = trial.run(core)
            note(
                f"{trial}: {result.coverage.branches[-1]:,} branches, {result.core_share:.0%} of core {core}"
            )
        except (BenchError, OSError) as error:
            note(f"{trial}: {error}")
            failed = True
    sys.exit(failed)


def run_all(trials: Sequence[Trial], cores: set[int]) -> bool:
    """Whether all of `trials` finished. One that fails does not hold up the rest."""
    claimed, spare = multiprocessing.Value("i", 0), os.sched_getaffinity(0) - cores
    workers = [
        multiprocessing.Process(target=work_through, args=(trials, claimed, core, spare)) for core in cores
    ]
    for worker in workers:
        worker.start()
    try:
        for worker in workers:
            worker.join()
    finally:
        for worker in workers:
            worker.terminate()
            worker.join()
    return all(worker.exitcode == 0 for worker in workers)
