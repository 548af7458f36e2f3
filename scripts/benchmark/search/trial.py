"""One campaign with its judgement, stored under a name made of all that it depends on."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from ..report import LEAST_TRUSTED_SHARE
from ..shell import failure
from ..trials import Track, folder_in_memory, read_stats
from .confine import confined
from .judge import Coverage, judge
from .lineup import Contestant, Subject, digest


@dataclass(frozen=True)
class Result:
    """What is kept of a trial."""

    coverage: Coverage
    core_share: float
    stats: Mapping[str, str]

    @property
    def starved(self) -> bool:
        """Whether other work took so much of the core that the trial is no fair measure."""
        return self.core_share < LEAST_TRUSTED_SHARE


@dataclass(frozen=True)
class Trial:
    """One of the repeated campaigns of a fuzzer on a program."""

    subject: Subject
    contestant: Contestant
    seconds: int
    number: int
    store: Path

    def __str__(self) -> str:
        return f"{self.subject.program.name}, {self.contestant.label}, trial {self.number}"

    @property
    def path(self) -> Path:
        """Where its result is stored."""
        key = digest([self.subject.identity.encode(), self.contestant.identity.encode()])
        return self.store / self.subject.program.name / f"{key}-{self.seconds}s-{self.number}.json"

    def stored(self) -> Result | None:
        """Its result, if it has ever finished."""
        if not self.path.exists():
            return None
        record = json.loads(self.path.read_text())
        return Result(Coverage(**record["coverage"]), record["core_share"], record["stats"])

    def run(self, core: int) -> Result:
        """Fuzzes, judges and stores."""
        contestant, log = self.contestant, self.path.with_suffix(".log")
        with folder_in_memory() as scratch:
            seeds, out = scratch / "seeds", scratch / "out"
            seeds.mkdir()
            for name, content in self.subject.seeds.items():
                (seeds / name).write_bytes(content)
            sandbox = [] if contestant.has_sandbox else confined(scratch)
            options = ["-i", str(seeds), "-o", str(out), "-V", str(self.seconds)]
            command = [*sandbox, *contestant.fuzz, *options, "--", *contestant.target]
            usage = Track(core, self.seconds, log.parent).run(command, scratch, log.name)
            # A fuzzer that a signal stops exits with 0 as well.
            if usage.wall_seconds < self.seconds:
                raise failure(f"Fuzzing for the whole {self.seconds} s", log)
            coverage = judge(self.subject.judge, out / "default/queue", self.seconds, core)
            result = Result(coverage, usage.core_share, read_stats(out / "default"))
        unfinished = self.path.with_suffix(f".{os.getpid()}")
        unfinished.write_text(json.dumps({"fuzzer": contestant.identity, **asdict(result)}, indent=1))
        unfinished.replace(self.path)
        return result
