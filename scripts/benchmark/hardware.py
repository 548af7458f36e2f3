"""Checks and times the whole Intel PT path on this machine, against the software tracer."""

import argparse
import json
import subprocess
from pathlib import Path

from . import report, seeds
from .options import add_shared_options, ptfuzz_executable, run_script
from .programs import BENCH_SET, Program, named, names
from .shell import BenchError, note
from .trials import Campaign, Entrant, Track, fixed_corpus, folder_in_memory, our_entrant

MOST_LOST_SHARE = 0.001


def parse_arguments() -> argparse.Namespace:
    """The command line."""
    parser = argparse.ArgumentParser(prog="scripts/test-pt", description=__doc__)
    add_shared_options(parser, names(BENCH_SET), "ptfuzz-test-pt", with_seeds=False)
    parser.add_argument("--emulated", action="store_true", help="use emulated PT, to test this script")
    parser.set_defaults(seconds=15)
    return parser.parse_args()


def consult_doctor(ptfuzz: Path, options: argparse.Namespace) -> list[str]:
    """Runs the self-check on each kind of core, and stops unless PT can be used. Returns its complaints."""
    saved = options.work / "doctor"
    (saved / "doctor.json").unlink(missing_ok=True)
    command = [str(ptfuzz), "doctor", "--save", str(saved), *["--emulated"] * options.emulated]
    healthy = subprocess.run(command, check=False).returncode == 0
    checks = json.loads((saved / "doctor.json").read_text())["checks"]
    about_pt = [check for check in checks if check["topic"] == "pt"]
    complaints = [check["found"] for check in about_pt if check["status"] != "ok"]
    if not healthy or not any("passed its self-check" in check["found"] for check in about_pt):
        raise BenchError(f"PT cannot be tested here: {'; '.join(complaints) or 'see above'}")
    return complaints


def edges_of(track: Track, entrant: Entrant, reset: str, corpus: list[bytes]) -> list[bytes]:
    """The edges and counts of each input."""
    with folder_in_memory() as scratch:
        (scratch / "corpus").mkdir()
        for index, content in enumerate(corpus):
            (scratch / "corpus" / str(index)).write_bytes(content)
        options = ["--reset", reset, "-q", "--edges", "-t", "10000", "-i", "corpus", "-o", "maps"]
        command = [*entrant.showmap, *options, "--", *entrant.target]
        track.run(command, scratch, f"{entrant.name}-{reset}-showmap.log")
        return [(scratch / "maps" / str(index)).read_bytes() for index in range(len(corpus))]


def compare_edges(track: Track, soft: Entrant, pt: Entrant, corpus: list[bytes]) -> list[str]:
    """Keeps the first input whose edges differ under each reset, with both maps."""
    complaints = []
    for reset in ("snapshot", "fork"):
        expected, found = (edges_of(track, entrant, reset, corpus) for entrant in (soft, pt))
        differing = [index for index in range(len(corpus)) if found[index] != expected[index]]
        if differing:
            for suffix, contents in (("input", corpus), (soft.name, expected), (pt.name, found)):
                (track.results / f"differs-{reset}.{suffix}").write_bytes(contents[differing[0]])
            complaints.append(f"{len(differing)} of {len(corpus)} inputs give other edges under {reset}")
        if not any(found):
            complaints.append(f"no input gives any edge under {reset}")
    return complaints


def judge_campaign(pt: Campaign, soft: Campaign) -> list[str]:
    """PT must lose next to no runs, and be stable where the software tracer is."""
    complaints = []
    lost, runs = int(pt.stats["traces_lost"]), int(pt.stats["execs_done"])
    if lost > runs * MOST_LOST_SHARE:
        complaints.append(f"{lost} of {runs} runs gave no whole trace")
    if soft.stats["var_byte_count"] == "0" and pt.stats["var_byte_count"] != "0":
        complaints.append(f"stability is {pt.stats['stability']}, and 100% under the software tracer")
    return complaints


def try_program(program: Program, ptfuzz: Path, options: argparse.Namespace) -> tuple[list[str], list[str]]:
    """Returns a row of the table, and the complaints."""
    track = Track(options.core, options.seconds, options.work / program.name)
    soft, pt = (
        our_entrant(ptfuzz, program.untouched, "--tracer", name, name=name)
        for name in ("soft", "pt-emulated" if options.emulated else "pt")
    )
    seed_folder = seeds.write(program.name, options.work)
    by_soft, by_pt = track.campaign(soft, seed_folder), track.campaign(pt, seed_folder)
    corpus = fixed_corpus([by_soft.queue, by_pt.queue])
    complaints = [*compare_edges(track, soft, pt, corpus), *judge_campaign(by_pt, by_soft)]
    row = [
        program.name,
        *(f"{campaign.rate:,.0f}{report.doubt(campaign.usage)}" for campaign in (by_pt, by_soft)),
        *(by_pt.stats[key] for key in ("stability", "traces_repeated", "traces_lost")),
        str(len(corpus)),
    ]
    return row, [f"{program.name}: {complaint}" for complaint in complaints]


def run(options: argparse.Namespace) -> None:
    """Raises if anything is wrong."""
    ptfuzz = ptfuzz_executable(options)
    complaints = consult_doctor(ptfuzz, options)
    header = ["program", "PT", "soft", "stability", "runs repeated", "runs lost", "inputs compared"]
    rows = []
    for program in named(options.programs):
        if not Path("/usr/bin", program.name).exists():
            note(f"SKIPPED: {program.name} is not installed; its package is {program.package}")
            continue
        row, found = try_program(program, ptfuzz, options)
        report.note_row(header, row)
        rows.append(row)
        complaints += found
    if not rows:
        raise BenchError("none of the programs is installed; install binutils, for one")

    kind = "Emulated PT" if options.emulated else "Intel PT"
    report.print_table(f"{kind}: runs per CPU-second in {options.seconds} s", header, rows)
    if complaints:
        raise BenchError("\n  ".join([f"{kind} failed; please report it with {options.work}", *complaints]))
    print(f"\n{kind} passed: every input compared gives the software tracer's edges under both resets.")


def main() -> None:
    """Runs the test."""
    run_script("test-pt", lambda: run(parse_arguments()))
