"""Times every command on a usual input and on ten times as much, then goes past each stated limit."""

import argparse
import os
from collections.abc import Sequence

from ..options import absolute, positive, ptfuzz_executable
from ..shell import CHECKOUT, install_packages, output_of
from ..trials import folder_in_memory
from . import growth, limits
from .rig import Rig

LIMITS = "limits"


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(prog="scripts/bench scale", description=__doc__)
    parts, cores = [*growth.PARTS, LIMITS], sorted(os.sched_getaffinity(0))
    add = parser.add_argument
    add("--parts", nargs="+", choices=parts, default=parts, help="what to run (default: all)")
    add("--divide", type=positive, default=1, metavar="N", help="make the inputs N times smaller")
    add("--core", type=int, choices=cores, default=cores[-1], metavar="CORE", help="(default: %(default)s)")
    add("--ptfuzz", type=absolute, metavar="FILE", help="the executable to time (default: a release build)")
    return parser.parse_args(arguments)


def run(arguments: Sequence[str]) -> None:
    """Runs each part in a folder of its own."""
    options = parse(arguments)
    install_packages(["gcc", "libc6-dev", "time"])
    ptfuzz = ptfuzz_executable(options)
    with folder_in_memory() as build:
        sample = build / "crossroads"
        output_of("cc", "-O2", "-s", str(CHECKOUT / "targets/crossroads.c"), "-o", str(sample))
        for name in options.parts:
            with folder_in_memory() as first, folder_in_memory() as second:
                rigs = [Rig(ptfuzz, options.core, folder, sample) for folder in (first, second)]
                if name == LIMITS:
                    limits.run(rigs[0])
                else:
                    part, usual = growth.PARTS[name]
                    part(rigs, max(usual // options.divide, 1))
