"""Fuzzes a program on a pseudo-terminal, and saves the last screen as docs/screen.svg."""

import argparse
import os
import pty
import subprocess
import termios
from collections.abc import Sequence
from contextlib import suppress

from benchmark import seeds
from benchmark.options import add_shared_options, ptfuzz_executable, run_script
from benchmark.programs import BENCH_SET
from benchmark.shell import CHECKOUT, BenchError, install_packages, note
from benchmark.trials import folder_in_memory

from .grid import last_screen
from .svg import draw

COLUMNS, ROWS = 110, 32


def record(command: Sequence[str]) -> str:
    """All that `command` writes to its terminal."""
    master, slave = pty.openpty()
    termios.tcsetwinsize(slave, (ROWS, COLUMNS))
    env = {"TERM": "xterm"} | {name: os.environ[name] for name in ("PATH", "HOME")}
    output = b""
    with (
        folder_in_memory() as folder,
        subprocess.Popen(command, cwd=folder, env=env, stdout=slave, stderr=slave) as child,
    ):
        os.close(slave)
        # A terminal with no writer left gives an error, not an end of file.
        with suppress(OSError):
            while chunk := os.read(master, 1 << 16):
                output += chunk
    if child.returncode != 0:
        raise BenchError(f"the campaign failed:\n{output[-1000:]!r}")
    return output.decode()


def run() -> None:
    """Uses the first of the programs that are named."""
    parser = argparse.ArgumentParser(prog="scripts/picture", description=__doc__)
    add_shared_options(parser, [program.name for program in BENCH_SET], "ptfuzz-bench", with_seeds=False)
    parser.set_defaults(programs=["xmllint"])
    options = parser.parse_args()
    program = next(program for program in BENCH_SET if program.name == options.programs[0])
    install_packages([program.package])
    settings = [
        "-i",
        str(seeds.write(program.name, options.work)),
        "-V",
        str(options.seconds),
        "-b",
        str(options.core),
    ]
    output = record([str(ptfuzz_executable(options)), *settings, program.name, *program.arguments])
    picture = CHECKOUT / "docs/screen.svg"
    picture.write_text(draw(last_screen(output, COLUMNS, ROWS)))
    note(f"Wrote {picture}")


def main() -> None:
    """Makes the picture."""
    run_script("picture", run)
