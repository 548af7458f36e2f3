"""Times `ptfuzz cov` on a usual campaign, on ten times its inputs, and on a program with a 100 MB library."""

import argparse
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import seeds
from .corpus_tools import pad
from .options import add_shared_options, positive, ptfuzz_executable
from .programs import BENCH_SET, named, names
from .report import print_as_measured
from .shell import install_packages
from .trials import Track, folder_in_memory, our_entrant

LARGE = ("/usr/bin/llvm-as", "@@", "-o", "/dev/null")
LARGE_SEED = "define i32 @f(i32 %x) {\n  %y = add i32 %x, 1\n  ret i32 %y\n}\n"


def report(track: Track, ptfuzz: Path, queue: Path, inputs: int | None) -> list[str]:
    """One row, for the campaign around `queue` with its entries padded to a number of `inputs`."""
    with folder_in_memory() as scratch:
        instance = scratch / "default"
        shutil.copytree(queue.parent, instance)
        entries = [path.read_bytes() for path in sorted(queue.glob("id:*"))]
        more = pad(entries, inputs or 0)[len(entries) :]
        for index, content in enumerate(more, len(entries)):
            (instance / "queue" / f"id:{index:06},padding").write_bytes(content)
        usage = track.run([str(ptfuzz), "cov", str(scratch)], scratch, "cov.log")
        page = (instance / "coverage/index.html").stat().st_size
    memory = f"{max(usage.memory) / 1e6:.0f}" if usage.memory else ""
    return [str(len(entries) + len(more)), f"{usage.cpu_seconds:.1f}", memory, f"{page / 1e6:.1f}"]


def rows(ptfuzz: Path, options: argparse.Namespace) -> Iterator[list[str]]:
    """Fuzzes each program for a corpus, then reports on it at each size."""
    for name in options.programs:
        track = Track(options.core, options.seconds, options.work / "cov" / name)
        sizes: list[int | None] = [None]
        if programs := named([name]):
            install_packages([programs[0].package])
            target, folder = programs[0].untouched, seeds.write(name, options.work)
            sizes += [options.files // 10, options.files]
        else:
            install_packages(["llvm"])
            target, folder = list(LARGE), options.work / "seeds" / name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "add.ll").write_text(LARGE_SEED)
        queue = track.campaign(our_entrant(ptfuzz, target), folder).queue
        yield from ([name, *report(track, ptfuzz, queue, inputs)] for inputs in sizes)


def run(arguments: Sequence[str]) -> None:
    """Prints one table."""
    parser = argparse.ArgumentParser(prog="scripts/bench cov", description=__doc__)
    choices, usual = [*names(BENCH_SET), "llvm-as"], ["readelf", "llvm-as"]
    add_shared_options(parser, choices, "ptfuzz-bench", with_seeds=False, usual=usual)
    parser.set_defaults(seconds=10)
    parser.add_argument("--files", type=positive, default=100_000, help="(default: %(default)s)")
    options = parser.parse_args(arguments)
    header = ["program", "inputs", "CPU s", "sampled peak, MB", "page, MB"]
    print_as_measured("ptfuzz cov", header, rows(ptfuzz_executable(options), options))
