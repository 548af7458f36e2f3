"""Reads what `perf record --call-graph dwarf` wrote for one core. perf_event_open(2) describes the records.

`perf script` would not do: it shows no stack that it cannot unwind, and the agent's has no file behind it.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from .shell import BenchError

LOST, COMM, EXIT, FORK, SAMPLE, MMAP2 = 2, 3, 4, 7, 9, 10
MISC_COMM_EXEC = 1 << 13
# Bits of `sample_type`, each for one word before the call chain.
IDENTIFIER, IP = 1 << 16, 1 << 0
BEFORE_CHAIN = IDENTIFIER | IP | sum(1 << bit for bit in (1, 2, 3, 6, 7, 8, 9))
# Greater entries of a call chain are markers.
MOST_ADDRESS = 2**64 - 4096
IP_REGISTER = 8


@dataclass(frozen=True)
class Sample:
    """Where a process was."""

    pid: int
    kernel: Sequence[int]
    """The call chain, innermost first; empty in user mode."""
    user: int
    """The address in user mode, or the one to which the kernel will return; 0 if there is none."""
    stack: Sequence[int]
    """The words at the top of the user-mode stack."""


@dataclass(frozen=True)
class Fork:
    """A new process."""

    pid: int
    parent: int


@dataclass(frozen=True)
class Exec:
    """A process has executed a program."""

    pid: int


@dataclass(frozen=True)
class Exit:
    """The end of a process's main thread."""

    pid: int


@dataclass(frozen=True)
class Mmap:
    """A new mapping."""

    pid: int
    address: int
    path: bytes


Record = Sample | Fork | Exec | Exit | Mmap


def read_sample(words: Sequence[int], sample_type: int, register_count: int) -> Sample:
    """From the body of its record."""
    pid = words[(sample_type & (IDENTIFIER | IP)).bit_count()] & 0xFFFF_FFFF
    chain_at = (sample_type & BEFORE_CHAIN).bit_count() + 1
    registers_at = chain_at + words[chain_at - 1] + 1
    kernel = [address for address in words[chain_at : registers_at - 1] if address < MOST_ADDRESS]
    if not words[registers_at - 1]:
        return Sample(pid, kernel, 0, [])
    stack_at = registers_at + register_count + 1
    room = words[stack_at - 1] // 8
    filled = words[stack_at + room] // 8 if room else 0
    return Sample(pid, kernel, words[registers_at + IP_REGISTER], words[stack_at : stack_at + filled])


def records(path: Path) -> Iterator[Record]:
    """In the order of time, since there is one core."""
    data = memoryview(path.read_bytes())
    first_event, _, at, size = struct.unpack_from("4Q", data, 24)
    sample_type, register_mask = (struct.unpack_from("Q", data, first_event + field)[0] for field in (24, 80))
    end = at + size
    while at < end:
        kind, misc, length = struct.unpack_from("IHH", data, at)
        body, at = data[at + 8 : at + length], at + length
        if kind == SAMPLE:
            yield read_sample(body.cast("Q"), sample_type, register_mask.bit_count())
        elif kind == MMAP2:
            pid, _, address = struct.unpack_from("IIQ", body)
            yield Mmap(pid, address, bytes(body[64:]).partition(b"\0")[0])
        elif kind == COMM and misc & MISC_COMM_EXEC:
            yield Exec(struct.unpack_from("I", body)[0])
        elif kind in (FORK, EXIT):
            pid, parent, thread = struct.unpack_from("III", body)
            if thread == pid:
                yield Fork(pid, parent) if kind == FORK else Exit(pid)
        elif kind == LOST:
            raise BenchError("perf has lost records; try again when the machine is less busy")
