"""Says which part of ptfuzz's work each sample of a recording belongs to.

The process decides first: the copies of the target for solving and for heap checks count as those, whatever
they do. Otherwise it is the innermost function that a rule names. Release builds keep no frame pointers, so
callers are the words on the stack that point into code, of which some may be left over from earlier calls.
"""

import os
import re
import struct
import subprocess
import tempfile
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import chain
from pathlib import Path

from .perf_data import Exec, Exit, Fork, Mmap, Record, Sample
from .shell import BenchError, output_of


class Part(Enum):
    """What time goes to, with its column's title."""

    TARGET = "target code"
    AGENT = "system calls, agent"
    KERNEL = "system calls, kernel"
    FAULTS = "page faults"
    RESTORE = "restore"
    MAP = "map check"
    HAND_OVER = "hand-over"
    MUTATION = "mutation, scheduling"
    SOLVING = "solving"
    HEAP = "heap checking"
    TRANSLATING = "translating"
    OTHER = "other"


Rules = Sequence[tuple[str, Part]]
"""Patterns for the names of functions. The first that matches decides, and if none does, the caller."""

KERNEL_RULES: Rules = [
    (r"^(asm_sysvec_|asm_common_interrupt|perf_event_)", Part.OTHER),
    (r"^(do_futex|__schedule)$", Part.HAND_OVER),
    (r"^asm_exc_page_fault$", Part.FAULTS),
]
AGENT_RULES: Rules = [
    (r"::buckets::|::batch::", Part.MAP),
    (r"::fuzzer::", Part.HAND_OVER),
    (r"::server::|restore_|::restore|rewind", Part.RESTORE),
    (r"(on|agent)_link$", Part.TRANSLATING),
    (r"^<?ptfuzz_agent::(?!machine::|memory::calls::munmap)|^agent_(?!clear|copy|touch)", Part.AGENT),
]
FUZZER_RULES: Rules = [
    (r"ptfuzz::(solve|campaign::compare)|::comparisons::|::comparer::", Part.SOLVING),
    (r"ptfuzz::(heap_checker|campaign::heap)", Part.HEAP),
    (r"soft_tracer::|iced_x86::|collafl_tables::|forksrv::coverage::code", Part.TRANSLATING),
    (r"(ptfuzz|forksrv)::coverage::|::buckets::", Part.MAP),
    (r"forksrv::journal::", Part.RESTORE),
    (r"ptfuzz::(output|inputs|commands|campaign::report)|forksrv::(native|sandbox)|aya", Part.OTHER),
    (r"forksrv::executor::|ptfuzz::runner::", Part.HAND_OVER),
    (r"ptfuzz::(mutate|corpus|campaign|dice)", Part.MUTATION),
]
AGENT_FILE, GUARD_FILE = b"/memfd:ptfuzz ", b"/memfd:heap-guard "
# The start of an x86-64 ELF file of type ET_EXEC.
EXECUTABLE_HEADER = re.compile(rb"\x7fELF\x02\x01\x01.{9}\x02\x00\x3e\x00", re.DOTALL)


class Code:
    """The functions of one program, each with the part that the rules give it."""

    def __init__(self, listing: str, rules: Rules) -> None:
        """`listing` is in the format of `nm` and of /proc/kallsyms."""
        symbols = re.findall(r"^([0-9a-f]+) [tT] ([^\t\n]+)", listing, re.MULTILINE)
        self.functions = sorted((int(address, 16), name) for address, name in symbols)
        self.starts = [address for address, _ in self.functions]
        self.rules = rules
        self.parts: dict[int, Part | None] = {}

    def __contains__(self, address: int) -> bool:
        # The listing does not say where the last function ends.
        return self.starts[0] <= address < self.starts[-1] + 4096

    def part_of(self, addresses: Iterable[int]) -> Part | None:
        """That of the first address for which there is a rule."""
        for index in (bisect(self.starts, address) - 1 for address in addresses if address in self):
            if index not in self.parts:
                name = self.functions[index][1]
                self.parts[index] = next((part for rule, part in self.rules if re.search(rule, name)), None)
            if self.parts[index]:
                return self.parts[index]
        return None


def agent_listing(ptfuzz: Path) -> str:
    """The symbols of the agent that `ptfuzz` embeds, which runs at its link address."""
    content = ptfuzz.read_bytes()
    for header in EXECUTABLE_HEADER.finditer(content, 1):
        sections_at, section_size, sections = struct.unpack_from("<40xQ10xHH", content, header.start())
        with tempfile.NamedTemporaryFile() as image:
            image.write(content[header.start() : header.start() + sections_at + section_size * sections])
            image.flush()
            # Other data may begin like an ELF file too.
            listing = subprocess.run(
                ["nm", "-C", image.name], capture_output=True, text=True, check=False
            ).stdout
        if "ptfuzz_agent::" in listing:
            return listing
    raise BenchError(f"{ptfuzz} holds no agent with symbols; profile a build that is not stripped")


class Role(Enum):
    """What ptfuzz has started a program for."""

    NATIVE = auto()
    MAIN = auto()
    COMPARER = auto()
    GUARDED = auto()


SIDE_WORK = {Role.NATIVE: Part.OTHER, Role.COMPARER: Part.SOLVING, Role.GUARDED: Part.HEAP}


@dataclass
class Copy:
    """A program that the fuzzer has started, with all its descendants."""

    first_pid: int
    """The process that runs up to the snapshot point, and then only forks workers."""
    role: Role = Role.NATIVE
    has_ended: bool = False


class Attribution:
    """The rules, applied to one executable on this kernel."""

    def __init__(self, ptfuzz: Path) -> None:
        self.path = os.fsencode(ptfuzz.resolve())
        self.fuzzer = Code(output_of("nm", "-C", str(ptfuzz)), FUZZER_RULES)
        self.agent = Code(agent_listing(ptfuzz), AGENT_RULES)
        self.kernel = Code(Path("/proc/kallsyms").read_text(), KERNEL_RULES)
        if not self.fuzzer.starts:
            raise BenchError(f"{ptfuzz} has no symbols; profile a build that is not stripped")
        if not any(self.kernel.starts):
            raise BenchError(
                "the kernel hides its addresses; run this as root, with kernel.kptr_restrict below 2"
            )

    def in_fuzzer(self, sample: Sample, base: int) -> Part:
        """The part of a sample in ptfuzz's own process."""
        part = self.kernel.part_of(sample.kernel)
        if part in (None, Part.FAULTS):
            part = self.fuzzer.part_of(address - base for address in chain([sample.user], sample.stack))
        return part or Part.OTHER

    def in_target(self, sample: Sample, copy: Copy) -> Part:
        """The part of a sample in the main copy of the target."""
        is_worker = sample.pid != copy.first_pid
        if sample.user in self.agent:
            part = self.agent.part_of(chain([sample.user], sample.stack)) or Part.AGENT
        else:
            part = Part.TARGET
        if not is_worker and part is not Part.RESTORE:
            return Part.OTHER
        if not sample.kernel:
            return part
        return self.kernel.part_of(sample.kernel) or (
            Part.KERNEL if part in (Part.TARGET, Part.AGENT) else part
        )

    def split(self, records: Iterable[Record], root: int) -> Counter[Part]:
        """Counts the samples of the ptfuzz process `root` and its descendants."""
        owners: dict[int, Copy | None] = {root: None}
        copies: list[Copy] = []
        base = 0
        counts: Counter[Part] = Counter()
        for record in records:
            if isinstance(record, Fork):
                # An id may be used again.
                if record.parent in owners:
                    owners[record.pid] = owners[record.parent]
                elif record.pid != root:
                    owners.pop(record.pid, None)
            if record.pid not in owners:
                continue
            copy = owners[record.pid]
            if copy is None:
                if isinstance(record, Sample):
                    counts[self.in_fuzzer(record, base)] += 1
                elif isinstance(record, Mmap) and record.path == self.path:
                    base = base or record.address
                elif isinstance(record, Exec) and record.pid != root:
                    copies.append(Copy(record.pid))
                    owners[record.pid] = copies[-1]
            elif isinstance(record, Sample):
                counts[SIDE_WORK.get(copy.role) or self.in_target(record, copy)] += 1
            elif isinstance(record, Mmap) and record.path.startswith(GUARD_FILE):
                copy.role = Role.GUARDED
            elif isinstance(record, Mmap) and record.path.startswith(AGENT_FILE) and copy.role is Role.NATIVE:
                # The main copy is the first, and is replaced only after it has ended.
                has_main = any(other.role is Role.MAIN and not other.has_ended for other in copies)
                copy.role = Role.COMPARER if has_main else Role.MAIN
            elif isinstance(record, Exit) and record.pid == copy.first_pid:
                copy.has_ended = True
        return counts
