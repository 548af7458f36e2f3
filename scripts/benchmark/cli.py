"""Chooses the benchmark that the command line names."""

import sys
from collections.abc import Callable

from . import (
    comparison,
    corpus_tools,
    daemons,
    heap,
    profiling,
    solving,
    translation,
    workers,
)
from .options import run_script
from .scale import cli as scale
from .search import cli as search

OTHER_BENCHMARKS: dict[str, Callable[[list[str]], None]] = {
    "search": search.run,
    "scale": scale.run,
    "profile": profiling.run,
    "translation": translation.run,
    "corpus-tools": corpus_tools.run,
    "daemons": daemons.run,
    "solving": solving.run,
    "heap": heap.run,
    "workers": workers.run,
}


def main() -> None:
    """Runs the benchmark."""
    if sys.argv[1:] and sys.argv[1] in OTHER_BENCHMARKS:
        run_script("bench", lambda: OTHER_BENCHMARKS[sys.argv[1]](sys.argv[2:]))
    else:
        epilog = f"Other benchmarks, each with its own --help: scripts/bench {'|'.join(OTHER_BENCHMARKS)}"
        run_script("bench", lambda: comparison.run(sys.argv[1:], epilog))
