"""What the command lines of `scripts/bench`, `scripts/sweep` and `scripts/test-pt` share."""

import argparse
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from .shell import CHECKOUT, BenchError


def positive(text: str) -> int:
    """A count of at least 1."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def absolute(text: str) -> Path:
    """A path that keeps its meaning in another working directory."""
    return Path(text).resolve()


def cache_folder(name: str) -> Path:
    """The folder of that name in the user's cache."""
    return absolute(os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache")) / name


def add_shared_options(
    parser: argparse.ArgumentParser,
    programs: Sequence[str],
    cache_name: str,
    *,
    with_seeds: bool = True,
    usual: Sequence[str] = (),
) -> None:
    """Adds the options that choose programs (by default the `usual` ones, or all), time, core and files."""
    add = parser.add_argument
    about = f"what to run (default: {' '.join(usual) or 'all'})"
    add("--programs", nargs="+", choices=programs, default=usual or programs, help=about)
    add("--seconds", type=positive, default=60, help="length of each campaign (default: %(default)s)")
    add_machine_options(parser, cache_name)
    if with_seeds:
        add("--seeds-only", action="store_true", help="write WORK/seeds and stop")


def add_machine_options(parser: argparse.ArgumentParser, cache_name: str) -> None:
    """Adds the options that choose core, executable and folder."""
    work = cache_folder(cache_name)
    cores = sorted(os.sched_getaffinity(0))
    add = parser.add_argument
    add("--core", type=int, choices=cores, default=cores[-1], metavar="CORE", help="(default: %(default)s)")
    add("--ptfuzz", type=absolute, metavar="FILE", help="the executable to time (default: a release build)")
    add("--work", type=absolute, default=work, help="builds and results (default: %(default)s)")


def ptfuzz_executable(options: argparse.Namespace) -> Path:
    """The one that `--ptfuzz` names, or else a new release build."""
    if options.ptfuzz:
        return Path(options.ptfuzz)
    subprocess.run([CHECKOUT / "scripts/build"], stdout=sys.stderr, check=True)
    return CHECKOUT / "target/release/ptfuzz"


def run_script(name: str, run: Callable[[], None]) -> None:
    """Calls `run`, and ends with a message rather than a traceback."""
    try:
        run()
    except (BenchError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{name}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
