"""Fuzzes the daemons of docs/daemons.md, beside a client that reconnects and one that restarts the daemon."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from .options import add_shared_options, ptfuzz_executable
from .report import doubt, print_as_measured
from .shell import CHECKOUT, BenchError, install_packages, note, output_of
from .trials import Track, our_entrant

PEER_SECONDS = 5
RECIPE = re.compile(r"^\| `(.+)` \| `ptfuzz -i (\S+) --listen (\S+) -- (.+)` \|$", re.MULTILINE)


@dataclass(frozen=True)
class Recipe:
    """One row of the manual's table."""

    package: str
    seeds: Path
    listen: str
    command: list[str]


def recipes() -> list[Recipe]:
    """All of the manual's."""
    rows = RECIPE.findall((CHECKOUT / "docs/daemons.md").read_text())
    return [Recipe(name, CHECKOUT / seeds, listen, line.split()) for name, seeds, listen, line in rows]


def peer_rates(recipe: Recipe, core: int) -> list[float]:
    """The seeds' runs per second when reconnecting, and when restarting."""
    note(f"{recipe.package}: a client reconnects, then restarts it")
    apart = [
        "taskset",
        "-c",
        str(core),
        "unshare",
        "--net",
        "--pid",
        "--fork",
        "--kill-child",
        "--mount-proc",
    ]
    client = [sys.executable, str(Path(__file__).with_name("daemon_client.py")), str(PEER_SECONDS)]
    return list(json.loads(output_of(*apart, *client, str(recipe.seeds), recipe.listen, *recipe.command)))


def measure(recipe: Recipe, ptfuzz: Path, options: argparse.Namespace) -> list[str]:
    """One row of the results."""
    track = Track(options.core, options.seconds, options.work / "results" / recipe.package)
    entrant = our_entrant(ptfuzz, recipe.command, "--listen", recipe.listen)
    campaign = track.campaign(entrant, recipe.seeds)
    seeds = [path.read_bytes() for path in sorted(recipe.seeds.iterdir())]
    replay = track.replay(entrant, seeds, campaign.rate)
    reconnecting, restarting = peer_rates(recipe, options.core)

    stats, plot = campaign.stats, (campaign.queue.parent / "plot_data").read_text().splitlines()[1:]
    edges = [plot[index].split(",")[-1].strip() for index in (0, len(plot) // 2, -1)]
    return [
        recipe.package,
        f"{campaign.rate:,.0f}{doubt(campaign.usage)}",
        f"{replay.rate:,.0f}{doubt(replay.usage)}",
        *(f"{peer:,.0f}" for peer in (reconnecting, restarting)),
        *(f"{campaign.rate / peer:,.2f}x, {replay.rate / peer:,.2f}x" for peer in (reconnecting, restarting)),
        ", ".join(edges),
        *(stats[key] for key in ("stability", "saved_crashes", "saved_hangs")),
    ]


def run(arguments: Sequence[str]) -> None:
    """Measures each daemon and prints the table."""
    parser = argparse.ArgumentParser(prog="scripts/bench daemons", description=__doc__)
    add_shared_options(parser, [each.package for each in recipes()], "ptfuzz-bench", with_seeds=False)
    options = parser.parse_args(arguments)
    if os.geteuid() != 0:
        raise BenchError("the untouched daemons need namespaces with real users in them; run this as root")
    chosen = [recipe for recipe in recipes() if recipe.package in options.programs]
    install_packages(["iproute2", *(recipe.package for recipe in chosen)])
    ptfuzz = ptfuzz_executable(options)
    speeds = ["campaign", "seeds", "reconnecting", "restarting", "over reconnecting", "over restarting"]
    header = ["daemon", *speeds, "edges: first, half-way, last", "stability", "crashes", "hangs"]
    print_as_measured("Runs per second", header, (measure(recipe, ptfuzz, options) for recipe in chosen))
