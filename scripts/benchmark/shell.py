"""Running other programs, and what the benchmark says when they fail."""

import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


class BenchError(Exception):
    """A failure whose message names the cause."""


def note(message: str) -> None:
    """Reports progress on stderr, which keeps stdout for the tables."""
    print(message, file=sys.stderr, flush=True)


def failure(what: str, log: Path) -> BenchError:
    """An error that quotes the end of `log`."""
    tail = log.read_text(errors="replace").splitlines()[-15:]
    return BenchError("\n".join([f"{what} failed. The end of {log}:", *tail]))


def output_of(*command: str, cwd: Path | None = None) -> str:
    """Runs `command` and returns its stdout."""
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise BenchError(f"`{' '.join(command)}` failed:\n{done.stderr}")
    return done.stdout


def with_input(command: Iterable[str], path: Path) -> list[str]:
    """`command` with `path` in place of @@."""
    return [str(path) if word == "@@" else word for word in command]


def install_packages(packages: Iterable[str]) -> None:
    """Installs those of `packages` that are missing."""
    subprocess.run([CHECKOUT / "scripts/install-packages", *packages], stdout=sys.stderr, check=True)
