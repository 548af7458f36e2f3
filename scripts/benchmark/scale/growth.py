"""One part for each thing that can be large. Each gets two rigs, and the size that is usual for it."""

import json
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from .. import seeds
from ..shell import install_packages
from . import fixtures
from .fixtures import sample_input, write_inputs
from .rig import GROWTH, Pair, Rig

Part = Callable[[Sequence[Rig], int], None]

WAYS = ("file", "stdin", "socket")
SEEDS_ONLY = ("-E", "1", "-t", "1000")
RESUME = ("-i", "-", "-o", "out", *SEEDS_ONLY)
UNION = ("showmap", "-q", "-C", "-o", "map")


def filled(title: str, unit: str, rigs: Sequence[Rig], usual: int, fill: Callable[[Rig, int], None]) -> Pair:
    """Has `fill` write each rig's inputs."""
    sizes = (usual, usual * GROWTH)
    for rig, size in zip(rigs, sizes, strict=True):
        fill(rig, size)
    return Pair(title, unit, rigs, sizes)


def inputs(rigs: Sequence[Rig], usual: int) -> None:
    """Long inputs, by each way in."""

    def fill(rig: Rig, length: int) -> None:
        write_inputs(rig.folder / "seeds", (sample_input(number, length) for number in range(4)))
        write_inputs(rig.folder / "corpus", (sample_input(number, length) for number in range(200)))
        (rig.folder / "crash").write_bytes(sample_input(0, length, crashes=True))

    pair = filled("Long inputs", "bytes", rigs, usual, fill)
    for way in WAYS:
        target, campaign = rigs[0].target(way), ("-i", "seeds", "-o", way, "-t", "1000", "-s", "1")
        # Trimming would leave nothing long to work on.
        pair.time(f"campaign, 2,000 runs, {way}", *campaign, "-E", "2000", "--no-trim", *target)
        pair.time(f"resume, {way}", *campaign, "-E", "1", *target)
        pair.time(f"showmap, 200 files, {way}", *UNION, "-i", "corpus", *target)
        pair.time(f"cmin, 200 files, {way}", "cmin", "-i", "corpus", "-o", f"{way}-kept", *target)
        pair.time(f"tmin, {way}", "tmin", "-i", "crash", "-o", "small", *target)
        pair.time(f"cov, {way}", "cov", way)
        for rig in rigs:
            shutil.copy(rig.folder / "crash", rig.folder / way / "default/crashes/id:999999")
        pair.time(f"triage, {way}", "triage", way)


def corpus(rigs: Sequence[Rig], usual: int) -> None:
    """Many entries, each with an edge of its own."""

    def fill(rig: Rig, files: int) -> None:
        write_inputs(rig.folder / "corpus", map(sample_input, range(files)))

    pair, target = filled("A large corpus", "entries", rigs, usual, fill), rigs[0].target("file")
    pair.time("campaign, seeds only", "-i", "corpus", "-o", "out", *SEEDS_ONLY, *target)
    pair.time("resume", *RESUME, *target)
    pair.time("status", "status", "out")
    pair.time("cov", "cov", "out")
    pair.time("cmin", "cmin", "-i", "corpus", "-o", "kept", *target)
    pair.time("showmap -C", *UNION, "-i", "corpus", *target)


def crashes(rigs: Sequence[Rig], usual: int) -> None:
    """Many crashes, each by a path of its own to one of eight bugs."""
    target = rigs[0].target("file")

    def fill(rig: Rig, files: int) -> None:
        rig.run("-o", "out", *SEEDS_ONLY, *target)
        saved = (sample_input(number, crashes=True) for number in range(files))
        write_inputs(rig.folder / "out/default/crashes", saved)

    pair = filled("Many crashes", "files", rigs, usual, fill)
    pair.time("triage", "triage", "out")
    pair.time("triage again", "triage", "out")
    pair.time("resume", *RESUME, *target)
    pair.time("cov", "cov", "out")
    pair.time("cmin -C", "cmin", "-C", "-i", "out", "-o", "kept")


def binary(rigs: Sequence[Rig], _usual: int) -> None:
    """Debian's tcpdump, and its llvm-nm, whose library has 110 MB."""
    install_packages(["llvm", "tcpdump"])
    programs = [
        ("tcpdump", "-nr", next(iter(seeds.pcap_files().values()))),
        ("llvm-nm", "-a", Path("/usr/bin/true").read_bytes()),
    ]
    edges = []
    for rig, (program, _, seed) in zip(rigs, programs, strict=True):
        (rig.folder / "program").symlink_to(f"/usr/bin/{program}")
        (rig.folder / "seeds").mkdir()
        (rig.folder / "seeds/seed").write_bytes(seed)
        (rig.folder / "junk").write_bytes(b"no format starts like this")
        rig.run("tables", "--json", "./program")
        edges.append(json.loads((rig.folder / "log").read_text())["edges"])
        shutil.rmtree(rig.folder / ".cache")
    pair = Pair("A large binary", "edges", rigs, edges)
    pair.time("tables, empty cache", "tables", "./program")
    pair.time("tables", "tables", "./program")
    targets = [["--", "./program", option, "@@"] for _, option, _ in programs]
    pair.time("showmap", *UNION, "-i", "seeds", ends=targets)
    pair.time("cmin", "cmin", "-i", "seeds", "-o", "kept", ends=targets)
    pair.time("tmin", "tmin", "-i", "junk", "-o", "small", ends=targets)
    pair.time("campaign, 2,000 runs", "-i", "seeds", "-o", "out", "-E", "2000", "-s", "1", ends=targets)
    pair.time("resume", *RESUME, ends=targets)
    pair.time("cov", "cov", "out")
    for rig, target in zip(rigs, targets, strict=True):
        # Neither is known to crash, so its refusal of junk stands in.
        rig.run("-i", "seeds", "-o", "failing", *SEEDS_ONLY, "--crash-exit-code", "1", *target)
        shutil.copy(rig.folder / "junk", rig.folder / "failing/default/crashes/id:999999")
    pair.time("triage", "triage", "failing")


def traces(rigs: Sequence[Rig], usual: int) -> None:
    """Long PT traces."""

    def fill(rig: Rig, megabytes: int) -> None:
        (rig.folder / "code").write_bytes(fixtures.branching_code())
        fixtures.write_trace(rig.folder / "trace", megabytes)

    pair = filled("A long trace", "MB", rigs, usual, fill)
    pair.time("decode", "decode", "trace", "--code", f"code@{fixtures.CODE_ADDRESS:#x}")


def captures(rigs: Sequence[Rig], usual: int) -> None:
    """Long packet captures."""

    def fill(rig: Rig, requests: int) -> None:
        clients = (fixtures.connection(client, 1, 100) for client in range(requests))
        fixtures.write_capture(rig.folder / "many.pcap", clients)
        fixtures.write_capture(rig.folder / "one.pcap", [fixtures.connection(0, requests, 1400)])

    pair = filled("A long capture", "requests", rigs, usual, fill)
    pair.time("import, a connection for each", "import", "many.pcap", "-o", "many")
    pair.time("import, one connection", "import", "one.pcap", "-o", "one")


def instances(rigs: Sequence[Rig], usual: int) -> None:
    """Many fuzzers in one output folder."""
    target = rigs[0].target("file")

    def fill(rig: Rig, count: int) -> None:
        rig.run("-o", "out", *SEEDS_ONLY, *target)
        for number in range(1, count):
            shutil.copytree(rig.folder / "out/default", rig.folder / f"out/other{number}")

    pair = filled("Many instances", "folders", rigs, usual, fill)
    pair.time("status", "status", "out")
    pair.time("cov", "cov", "out")
    pair.time("cmin", "cmin", "-i", "out", "-o", "kept")
    pair.time("resume", *RESUME, *target)


PARTS: dict[str, tuple[Part, int]] = {
    "inputs": (inputs, 100_000),
    "corpus": (corpus, 10_000),
    "crashes": (crashes, 1_000),
    "binary": (binary, 1),
    "traces": (traces, 20),
    "captures": (captures, 10_000),
    "instances": (instances, 100),
}
