"""CPU time of translated code with counters beside native code, on inputs that compute for about 0.3 s.

Native is a new process of the untouched binary. Under ptfuzz, `showmap -q -C --tracer soft` first runs small
inputs of the same kind, so that the code has been translated and laid out by heat as in any campaign. Steady
is what each further large input then adds to its time, restoring included. Cold is all of a showmap on one
large input: start-up, translation, and a run of code that has not been laid out. Every time is perf's
task-clock for the whole process tree, and the least of several rounds.
"""

import argparse
import lzma
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .meter import keep_off
from .options import add_machine_options, positive, ptfuzz_executable
from .report import print_as_measured
from .shell import BenchError, install_packages, note, with_input
from .trials import Track, folder_in_memory

# A large input holds this many small ones' worth of work.
LARGE = 30
# The translator samples one run in 16, and lays code out only after a sample.
WARM_UP_RUNS = 34


@dataclass(frozen=True)
class Workload:
    """A program, and its input for so many units of work."""

    package: str
    command: Sequence[str]
    make: Callable[[int], bytes]


@cache
def xz_stream() -> bytes:
    """Random words, each as common as in a real text."""
    chooser = random.Random(0)
    words = ["".join(chooser.choices("etaoinshrdlucmfwyp", k=chooser.randint(2, 9))) for _ in range(20_000)]
    weights = [1 / rank for rank in range(1, len(words) + 1)]
    return lzma.compress(" ".join(chooser.choices(words, weights, k=115_000)).encode())


SQL = b"""
create table t(id integer primary key, k int, s text);
with recursive c(x) as (select 1 union all select x + 1 from c where x < 5500)
    insert into t select x, x * 7919 % 1000, printf('%x-%d', x * x, x) from c;
create index i on t(k);
select count(*), sum(length(a.s)) from t a join t b on a.k = b.k where b.s like '%1%';
select k % 7, avg(id), max(upper(s)) from t group by 1 order by 2;
drop table t;
"""

LUA = b"""
do
  local function fib(n) if n < 2 then return n end return fib(n - 1) + fib(n - 2) end
  local numbers, words, counts = {}, {}, {}
  for i = 1, 13000 do numbers[i] = i * 7919 % 1000 end
  table.sort(numbers, function(a, b) return a > b end)
  for i, n in ipairs(numbers) do words[i] = ('%x'):format(n) end
  for word in table.concat(words, ' '):gmatch('%w+') do counts[word] = (counts[word] or 0) + 1 end
  print(fib(24), counts.ff)
end
"""

WORKLOADS = {
    "xz": Workload("xz-utils", ["/usr/bin/xz", "-dc", "@@"], lambda units: xz_stream() * units),
    "sqlite3": Workload("sqlite3", ["/usr/bin/sqlite3", "-bail"], lambda units: SQL * units),
    "lua5.4": Workload("lua5.4", ["/usr/bin/lua5.4", "@@"], lambda units: LUA * units),
}


def task_clock(track: Track, command: Sequence[str], scratch: Path) -> float:
    """The CPU milliseconds of `command`, more exactly than sampling /proc gives them."""
    counts = scratch / "counts"
    track.run(["perf", "stat", "-x;", "-e", "task-clock", "-o", str(counts), "--", *command], scratch, "log")
    for line in counts.read_text().splitlines():
        if ";msec;task-clock" in line:
            return float(line.partition(";")[0])
    raise BenchError(f"perf stat gave no task-clock:\n{counts.read_text()}")


def measure(name: str, ptfuzz: Path, options: argparse.Namespace) -> list[str]:
    """One program's row."""
    workload, track = WORKLOADS[name], Track(options.core, 0, options.work / "translation" / name)
    with folder_in_memory() as scratch:
        small, large = scratch / "small", scratch / "large"
        small.write_bytes(workload.make(1))
        large.write_bytes(workload.make(LARGE))

        def showmap(folder: str, inputs: Sequence[Path]) -> list[str]:
            (scratch / folder).mkdir()
            for index, original in enumerate(inputs):
                (scratch / folder / f"{index:04}").hardlink_to(original)
            flags = ["--tracer", "soft", "-q", "-C", "-t", "60000", "-i", folder, "-o", "edges"]
            return [str(ptfuzz), "showmap", *flags, "--", *workload.command]

        quiet = ["sh", "-c", 'exec "$@" <large >/dev/null', "sh"]
        warm_up = [small] * WARM_UP_RUNS + [large]
        commands = [
            [*quiet, *with_input(workload.command, large)],
            showmap("cold", [large]),
            showmap("few", warm_up),
            showmap("more", warm_up + [large] * options.runs),
        ]
        note(f"{name}: {options.rounds} rounds")
        rounds = [
            [task_clock(track, command, scratch) for command in commands] for _ in range(options.rounds)
        ]
    native, cold, few, more = map(min, zip(*rounds, strict=True))
    steady = (more - few) / options.runs
    return [
        name,
        f"{native:.0f}",
        f"{steady:.0f}",
        f"{steady / native:.2f}x",
        f"{cold:.0f}",
        f"{cold / native:.2f}x",
    ]


def run(arguments: Sequence[str]) -> None:
    """Prints one table."""
    parser = argparse.ArgumentParser(
        prog="scripts/bench translation",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--programs", nargs="+", choices=WORKLOADS, default=WORKLOADS, help="what to run (default: all)")
    add("--runs", type=positive, default=4, help="the further large inputs (default: %(default)s)")
    add("--rounds", type=positive, default=3, help="(default: %(default)s)")
    add_machine_options(parser, "ptfuzz-bench")
    options = parser.parse_args(arguments)
    install_packages(["linux-perf", *(WORKLOADS[name].package for name in options.programs)])
    ptfuzz = ptfuzz_executable(options)
    keep_off(options.core)
    header = ["program", "native", "steady", "steady / native", "cold", "cold / native"]
    rows = (measure(name, ptfuzz, options) for name in options.programs)
    print_as_measured("Translated code with counters, CPU milliseconds per run", header, rows)
