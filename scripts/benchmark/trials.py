"""The two measurements: a campaign, and one pass over a fixed corpus."""

import math
import os
import random
import shutil
import tempfile
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .meter import Usage, measure
from .shell import BenchError, note

OURS = "ptfuzz"
CORPUS_FILES_PER_QUEUE = 100
CORPUS_SECONDS = 5
CORPUS_MOST_LINKS = 300_000
# An input that one build survives may crash another, which both showmap commands report with status 2.
SHOWMAP_STATUSES = (0, 2)


@dataclass(frozen=True)
class Entrant:
    """A fuzzer together with the build of the program that it runs."""

    name: str
    fuzz: Sequence[str]
    showmap: Sequence[str]
    target: Sequence[str]
    has_coverage: bool = True


def our_entrant(ptfuzz: Path, target: Sequence[str], *flags: str, name: str = OURS) -> Entrant:
    """ptfuzz with its default settings, but for `flags`."""
    return Entrant(name, [str(ptfuzz), *flags], [str(ptfuzz), "showmap", *flags], target)


@dataclass(frozen=True)
class Campaign:
    """The result of fuzzing for a fixed time."""

    usage: Usage
    stats: dict[str, str]
    queue: Path

    @property
    def rate(self) -> float:
        """Runs per second for which the core was busy, so that no short-lived process goes uncharged."""
        return int(self.stats["execs_done"]) / self.usage.core_seconds


@dataclass(frozen=True)
class Replay:
    """The result of collecting coverage for a fixed corpus."""

    usage: Usage
    runs: int

    @property
    def rate(self) -> float:
        """Runs per CPU-second."""
        return self.runs / self.usage.cpu_seconds


def read_stats(instance: Path) -> dict[str, str]:
    """The `fuzzer_stats` of an output folder's instance."""
    lines = (line.partition(":") for line in (instance / "fuzzer_stats").read_text().splitlines())
    return {key.strip(): value.strip() for key, _, value in lines}


@contextmanager
def folder_in_memory() -> Iterator[Path]:
    """A temporary folder that no disk slows down."""
    with tempfile.TemporaryDirectory(prefix="ptfuzz-bench-", dir="/dev/shm") as folder:
        yield Path(folder)


@dataclass(frozen=True)
class Track:
    """The conditions that all entrants share."""

    core: int
    seconds: int
    results: Path

    def run(
        self,
        command: Sequence[str],
        scratch: Path,
        log: str,
        *,
        good_statuses: Container[int] = (0,),
        until: Callable[[float], bool] | None = None,
    ) -> Usage:
        """Measures `command` in an environment that is the same for all. The options are `measure`'s."""
        inherited = ("PATH", "HOME", "XDG_CACHE_HOME", "AFL_PATH")
        env = {name: os.environ[name] for name in inherited if name in os.environ} | {
            "LC_ALL": "C",
            "TMPDIR": str(scratch),
            "AFL_TMPDIR": str(scratch),
            "AFL_NO_UI": "1",
            # The core is already chosen, and the host's settings stay as they are.
            "AFL_NO_AFFINITY": "1",
            "AFL_SKIP_CPUFREQ": "1",
            "AFL_I_DONT_CARE_ABOUT_MISSING_CRASHES": "1",
        }
        self.results.mkdir(parents=True, exist_ok=True)
        return measure(
            command, self.core, env, scratch, self.results / log, good_statuses=good_statuses, until=until
        )

    def campaign(self, entrant: Entrant, seeds: Path) -> Campaign:
        """Fuzzes from `seeds`, and keeps the output folder among the results."""
        note(f"{self.results.name}: {entrant.name} fuzzes for {self.seconds} s")
        kept = self.results / entrant.name
        with folder_in_memory() as scratch:
            options = ["-i", str(seeds), "-o", str(scratch / "out"), "-V", str(self.seconds)]
            usage = self.run([*entrant.fuzz, *options, "--", *entrant.target], scratch, f"{entrant.name}.log")
            shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(scratch / "out/default", kept)
        campaign = Campaign(usage, read_stats(kept), kept / "queue")
        note(f"{self.results.name}: {entrant.name} made {campaign.rate:,.0f} runs per CPU-second")
        return campaign

    def replay(self, entrant: Entrant, corpus: Sequence[bytes], expected_rate: float) -> Replay:
        """Runs `corpus` as many whole times as make start-up a small share."""

        def run_about(runs: float) -> Replay:
            return self.run_rounds(entrant, corpus, math.ceil(min(runs, CORPUS_MOST_LINKS) / len(corpus)))

        # A corpus can be many times slower than the campaign that found it, so a short pass comes first.
        seconds = min(CORPUS_SECONDS, self.seconds)
        replay = run_about(expected_rate * seconds / 10)
        if replay.usage.cpu_seconds < seconds / 2:
            replay = run_about(replay.rate * seconds)
        note(f"{self.results.name}: {entrant.name} took {1e6 / replay.rate:,.1f} microseconds per file")
        return replay

    def run_rounds(self, entrant: Entrant, corpus: Sequence[bytes], rounds: int) -> Replay:
        """Collects the coverage of a folder that holds `corpus` so many times."""
        note(f"{self.results.name}: {entrant.name} runs {len(corpus)} files {rounds} times")
        with folder_in_memory() as scratch:
            inputs, edges = scratch / "corpus", scratch / "edges"
            inputs.mkdir()
            for index, content in enumerate(corpus):
                original = inputs / f"{0:06}-{index:03}"
                original.write_bytes(content)
                for turn in range(1, rounds):
                    os.link(original, inputs / f"{turn:06}-{index:03}")
            # Relative, because afl-showmap takes any path under /dev for a device.
            options = ["-q", "-C", "-t", "5000", "-i", inputs.name, "-o", edges.name]
            command = [*entrant.showmap, *options, "--", *entrant.target]
            usage = self.run(command, scratch, f"{entrant.name}-showmap.log", good_statuses=SHOWMAP_STATUSES)
            if entrant.has_coverage and not edges.read_bytes():
                raise BenchError(f"{entrant.name} found no coverage in the fixed corpus")
        return Replay(usage, rounds * len(corpus))


def fixed_corpus(queues: Sequence[Path]) -> list[bytes]:
    """An equal sample of each queue, so that no fuzzer's taste in inputs decides the result."""
    chooser = random.Random(0)
    entries = [[path for path in sorted(queue.glob("id:*")) if path.stat().st_size] for queue in queues]
    each = min(CORPUS_FILES_PER_QUEUE, *map(len, entries))
    corpus = [path.read_bytes() for paths in entries for path in chooser.sample(paths, each)]
    chooser.shuffle(corpus)
    return corpus
