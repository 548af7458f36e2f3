"""Times `ptfuzz cov` on a usual campaign, on ten times its inputs, and on a program with a 100 MB library."""

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path

from . import seeds
from .corpus_tools import pad
from .options import add_shared_options, positive, ptfuzz_executable
from .programs import BENCH_SET
from .report import print_table
from .shell import install_packages
from .trials import Entrant, Track, folder_in_memory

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


def run(arguments: Sequence[str]) -> None:
    """Fuzzes each program for a corpus, then reports on it."""
    parser = argparse.ArgumentParser(prog="scripts/bench cov", description=__doc__)
    names = [*(program.name for program in BENCH_SET), "llvm-as"]
    add_shared_options(parser, names, "ptfuzz-bench", with_seeds=False)
    parser.set_defaults(seconds=10, programs=["readelf", "llvm-as"])
    parser.add_argument("--files", type=positive, default=100_000, help="(default: %(default)s)")
    options = parser.parse_args(arguments)
    ptfuzz, rows = ptfuzz_executable(options), []
    for name in options.programs:
        track = Track(options.core, options.seconds, options.work / "cov" / name)
        sizes: list[int | None] = [None]
        if program := next((program for program in BENCH_SET if program.name == name), None):
            install_packages([program.package])
            target, folder = [f"/usr/bin/{name}", *program.arguments], seeds.write(name, options.work)
            sizes += [options.files // 10, options.files]
        else:
            install_packages(["llvm"])
            target, folder = list(LARGE), options.work / "seeds" / name
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "add.ll").write_text(LARGE_SEED)
        queue = track.campaign(Entrant("ptfuzz", [str(ptfuzz)], [], target), folder).queue
        rows += [[name, *report(track, ptfuzz, queue, inputs)] for inputs in sizes]
    print_table("ptfuzz cov", ["program", "inputs", "CPU s", "sampled peak, MB", "page, MB"], rows)
