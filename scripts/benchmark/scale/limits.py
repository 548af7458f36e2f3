"""Input past each limit that the manual states, under a cap on memory."""

import os
import struct
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..shell import CHECKOUT, BenchError, output_of
from . import fixtures
from .fixtures import write_hollow
from .growth import SEEDS_ONLY, UNION
from .rig import Rig, Table

CAP = 1 << 30
HUGE = 16 << 30
"""A file of this length cannot be read whole under the cap."""
PATIENCE_SECONDS = 60
SHOWN_CHARACTERS = 150


@dataclass(frozen=True)
class Excess:
    """A command that goes past a limit, and how it has to end."""

    name: str
    arguments: Sequence[str]
    status: int
    says: str


def of_inputs(rig: Rig) -> Iterator[Excess]:
    """Inputs, transcripts and dictionaries."""
    file, socket = rig.target("file"), rig.target("socket")
    write_hollow(rig.folder / "huge/zeros", b"", HUGE)
    write_hollow(rig.folder / "talk", b"ptfuzz conversation\n", HUGE)
    (rig.folder / "token").write_text(f'"{"x" * 129}"\n')
    cut, campaign = "only the first 67108864 bytes", ("-o", "out", *SEEDS_ONLY)
    yield Excess("a seed over -G", [*campaign, "-i", "huge", *file], 0, "only the first 1048576 bytes")
    yield Excess("showmap, over 64 MiB", [*UNION, "-i", "huge", *file], 0, cut)
    # What it keeps is copied whole.
    write_hollow(rig.folder / "large/zeros", b"", 100 << 20)
    yield Excess("cmin, over 64 MiB", ["cmin", "-i", "large", "-o", "kept", *file], 0, cut)
    yield Excess("tmin, over 64 MiB", ["tmin", "-i", "huge/zeros", "-o", "small", *file], 0, cut)
    yield Excess("replay, over 64 MiB", ["replay", "huge/zeros", *file], 0, cut)
    yield Excess("replay, no end", ["replay", "/dev/zero", *file], 0, cut)
    yield Excess("a transcript", [*UNION, "-i", "talk", *socket], 1, "longer than any conversation")
    yield Excess("a dictionary over 16 MiB", [*campaign, "-x", "huge/zeros", *file], 1, "over 16 MiB")
    yield Excess("a token over 128 bytes", [*campaign, "-x", "token", *file], 1, "1 to 128 bytes")
    yield Excess("a file as such a token", [*campaign, "-x", "huge", *file], 1, "1 to 128 bytes")


def of_options(rig: Rig) -> Iterator[Excess]:
    """Numbers and names on the command line."""
    for option, value, says in [
        ("-G", "67108865", "1..=67108864"),
        ("-j", "1025", "0..=1024"),
        ("-t", "4", "invalid value"),
        ("-e", "x" * 17, "up to 16"),
        ("-S", "x" * 51, "up to 50"),
        ("--sync-every", "86401", "to 86400"),
    ]:
        yield Excess(f"{option} {value[:8]}", [option, value, *rig.target("file")], 1, says)


def of_folders(rig: Rig) -> Iterator[Excess]:
    """Files in an output folder or a store."""
    target = rig.target("file")
    rig.run("-o", "swollen", *SEEDS_ONLY, *target)
    write_hollow(rig.folder / "swollen/default/crashes/id:000000", b"", HUGE)
    yield Excess("triage, over 64 MiB", ["triage", "swollen"], 0, "only the first 67108864 bytes")
    yield Excess("cov, over 64 MiB", ["cov", "swollen"], 0, "only the first 67108864 bytes")
    os.truncate(rig.folder / "swollen/default/fuzzer_stats", HUGE)
    yield Excess("fuzzer_stats", ["status", "swollen"], 0, "default: ptfuzz")
    write_hollow(rig.folder / "damaged/campaign.json", b"", HUGE)
    yield Excess("a store's description", ["status", "damaged"], 1, "is damaged")
    rig.run("-o", "host", "--sync", "store", *SEEDS_ONLY, *target)
    write_hollow(rig.folder / "store/findings" / ("0" * 32), b"", HUGE)
    yield Excess("a store's batch", ["triage", "store"], 0, "it is too large")


def of_recordings(rig: Rig) -> Iterator[Excess]:
    """Captures, traces and binaries."""
    long = fixtures.connection(0, 100, 20_000)
    fixtures.write_capture(rig.folder / "long.pcap", [long])
    yield Excess("import, a seed over 1 MiB", ["import", "long.pcap", "-o", "long"], 0, "after 1 MiB")
    flows = (fixtures.connection(client, 1, 60_000, closes=False) for client in range(2000))
    fixtures.write_capture(rig.folder / "open.pcap", flows)
    yield Excess("import, flows over 64 MiB", ["import", "open.pcap", "-o", "open"], 0, "2000 new seeds")
    record = struct.pack("<4I", 0, 0, 2**32 - 1, 2**32 - 1)
    write_hollow(rig.folder / "record.pcap", fixtures.PCAP_HEADER + record, HUGE)
    yield Excess("import, a record of 4 GiB", ["import", "record.pcap", "-o", "none"], 1, "is damaged")

    (rig.folder / "code").write_bytes(fixtures.branching_code())
    code = ("--code", f"code@{fixtures.CODE_ADDRESS:#x}")
    write_hollow(rig.folder / "trace", fixtures.trace_start(), HUGE)
    yield Excess("decode --reference", ["decode", "--reference", "trace", *code], 1, "leave out --reference")
    write_hollow(rig.folder / "perf.data", b"PERFILE2" + struct.pack("<6Q", 104, 0, 0, 0, 104, 2**62), HUGE)
    yield Excess("decode, a forged length", ["decode", "perf.data"], 1, "past its end")
    write_hollow(rig.folder / "program", rig.sample.read_bytes(), HUGE)
    yield Excess("tables, over 4 GiB", ["tables", "./program"], 1, "memory")


def of_the_sandbox(rig: Rig) -> Iterator[Excess]:
    """The bounds on a target. What this one takes is bounded too."""
    unruly = str(rig.folder / "unruly")
    output_of("cc", "-O1", str(CHECKOUT / "targets/unruly.c"), "-o", unruly)
    for name, case, says in [
        ("a target over --rss-limit", "taking_memory", "was killed"),
        ("over 1,024 processes", "taking_process_ids", "was killed"),
        ("scratch over 320 MiB", "filling_the_disk", "exited with status 0"),
    ]:
        (rig.folder / case).write_text(case)
        limit = ["--rss-limit", "100"] * (case == "taking_memory")
        yield Excess(name, ["showmap", "-i", case, "-o", "map", "-t", "20000", *limit, unruly, "@@"], 0, says)


def try_out(rig: Rig, excess: Excess, table: Table) -> bool:
    """Adds its row, and tells whether it ended as it has to."""
    usage = rig.folder / "usage"
    wrappers = [
        *("time", "-q", "-f", "%U %S %M", "-o", str(usage)),
        *("timeout", "-s", "KILL", str(PATIENCE_SECONDS)),
        *("prlimit", f"--as={CAP}", "taskset", "-c", str(rig.core)),
    ]
    done = subprocess.run(
        [*wrappers, str(rig.ptfuzz), *excess.arguments],
        cwd=rig.folder,
        env=rig.environment(),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        check=False,
    )
    user, system, kilobytes = map(float, usage.read_text().split())
    lines = (done.stdout + done.stderr).decode(errors="replace").splitlines()
    wanted = [line for line in lines if excess.says in line]
    is_right = bool(wanted) and done.returncode == excess.status
    said = (wanted or lines[-1:] or [""])[0].strip().replace(f"{rig.folder}/", "")[:SHOWN_CHARACTERS]
    figures = [f"{user + system:.2f}", f"{kilobytes * 1024 / 1e6:.0f}", str(done.returncode)]
    table.add([excess.name, *figures, said if is_right else f"WRONG: {said}"])
    return is_right


def run(rig: Rig) -> None:
    """Tries them all, and fails if one ends wrongly."""
    headings = ["past the limit".ljust(26), "CPU s", "peak MB", "status", "what ptfuzz says"]
    table = Table(f"Limits, in {CAP >> 20:,} MiB of address space", headings)
    groups = (of_inputs, of_options, of_folders, of_recordings, of_the_sandbox)
    wrong = [excess.name for group in groups for excess in group(rig) if not try_out(rig, excess, table)]
    if wrong:
        raise BenchError(f"these did not end as they should: {'; '.join(wrong)}")
