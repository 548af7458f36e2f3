"""One program's trial: a campaign, then its corpus against native runs."""

import json
import re
import shlex
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from benchmark.shell import CHECKOUT, BenchError, note, output_of
from benchmark.trials import Entrant, Track, folder_in_memory

from .programs import Program

NATIVE = "native"


@dataclass(frozen=True)
class Result:
    """What became of one program."""

    rate: float
    """Runs per CPU-second."""
    stats: dict[str, str]
    """The campaign's `fuzzer_stats`; empty if it failed."""
    corpus: str
    """`NATIVE`, or what went wrong."""

    @property
    def passed(self) -> bool:
        """Whether the program behaved as it does natively, and no crash was false."""
        return self.corpus == NATIVE and self.stats["saved_unconfirmed"] == "0"

    @property
    def restored_share(self) -> float:
        """The percentage of runs that were restored in place."""
        return float(self.stats.get("restored_in_place", "0").rstrip("%"))


@dataclass(frozen=True)
class Trial:
    """The tools and limits that all programs share."""

    ptfuzz: Path
    checker: Path
    core: int
    seconds: int
    most_files: int
    results: Path

    def result(self, program: Program, seeds: Path, resume: bool) -> Result:
        """Runs the trial. With `resume`, one that has passed before at this length is not run again."""
        track = Track(self.core, self.seconds, self.results / program.name)
        record = track.results / f"passed-{self.seconds}s.json"
        if resume and record.exists():
            return Result(**json.loads(record.read_text()))
        shutil.rmtree(track.results, ignore_errors=True)
        command = shlex.split(f"/usr/bin/{program.command}")
        try:
            campaign = track.campaign(Entrant("ptfuzz", [str(self.ptfuzz)], [], command), seeds)
        except BenchError as error:
            note(str(error))
            return Result(0, {}, "the campaign failed")
        result = Result(campaign.rate, campaign.stats, self.compare(track, command, campaign.queue))
        note(f"{program.name}: {result.corpus}, {result.restored_share}% restored in place")
        if result.passed:
            record.write_text(json.dumps(asdict(result)))
        return result

    def compare(self, track: Track, command: list[str], queue: Path) -> str:
        """Checks status and output against native runs, and that the bitmap repeats."""
        settings = {
            "CORPUS": queue,
            "COMMAND": shlex.join(command),
            "MOST_FILES": self.most_files,
            "TRACER": "soft",
        }
        check = ["env", *(f"{name}={value}" for name, value in settings.items()), str(self.checker)]
        try:
            with folder_in_memory() as scratch:
                track.run([*check, "--ignored", "--exact", "bench_set::any_corpus"], scratch, "corpus.log")
        except BenchError as error:
            note(str(error))
        log = (track.results / "corpus.log").read_text(errors="replace")
        if "test result: ok. 1 passed" in log:
            return NATIVE
        differing = re.search(r"\d+ runs differ", log)
        return differing[0] if differing else "the check failed"


def build_checker(work: Path) -> Path:
    """Builds the end-to-end tests, and returns a copy that a later build cannot disturb."""
    build = ["cargo", "test", "--locked", "--test", "e2e", "--no-run", "--message-format=json"]
    messages = map(json.loads, output_of(*build, cwd=CHECKOUT).splitlines())
    built = next(each["executable"] for each in messages if each.get("target", {}).get("name") == "e2e")
    (work / "checker").unlink(missing_ok=True)
    return Path(shutil.copy(built, work / "checker"))
