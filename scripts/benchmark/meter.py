"""Runs a command on one core and measures its whole process tree.

`wait4` alone would miss processes that die with their pid namespace, so the tree is also sampled from
/proc while it lives. Neither sees such a process if it is short-lived, but the core's own count does.
"""

import os
import select
import signal
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .shell import failure

SAMPLE_SECONDS = 0.1
SAMPLES_PER_MEMORY_READING = 10
TICKS_PER_SECOND = os.sysconf("SC_CLK_TCK")


@dataclass(frozen=True)
class Usage:
    """What a process tree used."""

    cpu_seconds: float
    core_seconds: float
    """The time for which its core was busy with anything, which is an upper bound."""
    wall_seconds: float
    memory: Sequence[int]
    """Its proportional set size in bytes, about once a second."""

    @property
    def core_share(self) -> float:
        """Near 1 when the core was ours alone and no process was missed."""
        return self.cpu_seconds / self.wall_seconds


class Processes:
    """All processes at one moment."""

    def __init__(self) -> None:
        self.children: dict[int, list[int]] = defaultdict(list)
        self.ticks: dict[int, int] = {}
        """The CPU time of each, with that of the children it has reaped."""
        for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
            try:
                # The name, in parentheses, may itself hold any character.
                fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            except OSError:
                continue
            if fields:
                self.children[int(fields[1])].append(pid)
                self.ticks[pid] = sum(map(int, fields[11:15]))

    def tree(self, root: int) -> list[int]:
        """`root` and its descendants."""
        tree = [root]
        for pid in tree:
            tree.extend(self.children[pid])
        return tree

    def cpu_seconds(self, root: int) -> float:
        """What the tree of `root` has used."""
        return sum(self.ticks.get(pid, 0) for pid in self.tree(root)) / TICKS_PER_SECOND


def proportional_size(pid: int) -> int:
    """The memory of `pid` with shared pages divided among their users; 0 if it has gone."""
    try:
        # It lives in the fuzzer's address space, which would count twice.
        if Path(f"/proc/{pid}/comm").read_bytes() == b"sandbox-init\n":
            return 0
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
    except OSError:
        return 0
    return sum(int(line.split()[1]) * 1024 for line in lines if line.startswith("Pss:"))


def unused_seconds(core: int) -> float:
    """How long `core` has been idle, waiting for a disk, or taken away by the hypervisor."""
    lines = (line.split() for line in Path("/proc/stat").read_text().splitlines())
    _, _, _, _, idle, waiting, _, _, stolen, *_ = next(words for words in lines if words[0] == f"cpu{core}")
    return (int(idle) + int(waiting) + int(stolen)) / TICKS_PER_SECOND


def keep_off(core: int) -> None:
    """Moves this process, in which the sampling happens, off the measured core if it can."""
    os.sched_setaffinity(0, os.sched_getaffinity(0) - {core} or {core})


def measure(
    command: Sequence[str],
    core: int,
    env: Mapping[str, str],
    cwd: Path,
    log: Path,
    *,
    good_statuses: Container[int] = (0,),
    until: Callable[[float], bool] | None = None,
) -> Usage:
    """Runs `command` to its end, pinned to `core`, with its output in `log`.

    `until` is told the CPU seconds so far at each sample, and says whether to ask the command to stop.
    """
    started, unused = time.monotonic(), unused_seconds(core)
    with log.open("w") as sink:
        pinned = ["taskset", "-c", str(core), *command]
        child = subprocess.Popen(pinned, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=sink, stderr=sink)
    exit_signal = os.pidfd_open(child.pid)
    sampled, visible, sampled_at, samples, memory = 0.0, 0.0, started, 0, []
    try:
        while not select.select([exit_signal], [], [], SAMPLE_SECONDS)[0]:
            now, processes = time.monotonic(), Processes()
            seconds = processes.cpu_seconds(child.pid)
            # A process that dies unreaped takes its time with it.
            sampled, visible, sampled_at = sampled + max(seconds - visible, 0), seconds, now
            samples += 1
            if samples % SAMPLES_PER_MEMORY_READING == 0:
                memory.append(sum(map(proportional_size, processes.tree(child.pid))))
            if until and until(sampled):
                signal.pidfd_send_signal(exit_signal, signal.SIGTERM)
                until = None
        ended, unused = time.monotonic(), unused_seconds(core) - unused
        _, status, reaped = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    finally:
        os.close(exit_signal)
        if child.returncode is None:
            child.terminate()
            child.wait()
    if child.returncode not in good_statuses:
        raise failure(f"`{' '.join(command)}`", log)
    # The time after the last sample is charged in full, so that the figure errs against the fuzzer.
    cpu_seconds = max(reaped.ru_utime + reaped.ru_stime, sampled + ended - sampled_at)
    return Usage(cpu_seconds, max(cpu_seconds, ended - started - unused), ended - started, memory)
