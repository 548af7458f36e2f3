"""Who fuzzes what: the programs and fuzzers of a comparison, each with all that its results depend on."""

import hashlib
import os
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .. import seeds
from ..instrument import CMPLOG, LLVM_COV, installed_version, instrumented
from ..programs import Program
from ..shell import BenchError


def digest(parts: Iterable[bytes]) -> str:
    """A short name for a sequence of contents."""
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()[:16]


def digest_of_files(*paths: Path) -> str:
    """A short name for what the files hold."""
    return digest(path.read_bytes() for path in paths)


@dataclass(frozen=True)
class Subject:
    """A program, with the seeds and the judge that all fuzzers share."""

    program: Program
    seeds: seeds.Seeds
    judge: Sequence[str]
    identity: str


@dataclass(frozen=True)
class Contestant:
    """A fuzzer, set up for one program."""

    label: str
    """Only for display, so that equal set-ups share their trials across comparisons."""
    fuzz: Sequence[str]
    target: Sequence[str]
    has_sandbox: bool
    identity: str


def subject(program: Program, work: Path) -> Subject:
    """Builds the judge of `program` if that is missing."""
    judge = instrumented(program, work, LLVM_COV)
    inputs = seeds.MAKERS[program.name]()
    # The versions stand for Debian's binary and its libraries.
    words = [*program.arguments, *map(installed_version, program.sources), *inputs]
    identity = digest([judge.read_bytes(), *map(str.encode, words), *inputs.values()])
    return Subject(program, inputs, [str(judge), *program.arguments], identity)


def afl_contestant(label: str, program: Program, work: Path) -> Contestant:
    """AFL++ with CmpLog, whose two builds are made if they are missing."""
    fuzzer = shutil.which("afl-fuzz")
    if not fuzzer:
        raise BenchError("afl-fuzz is not on the PATH; install AFL++")
    plain, cmplog = instrumented(program, work), instrumented(program, work, CMPLOG)
    identity = digest_of_files(Path(fuzzer), plain, cmplog)
    return Contestant(label, [fuzzer, "-c", str(cmplog)], [str(plain), *program.arguments], False, identity)


def our_contestant(label: str, ptfuzz: Path, arguments: Sequence[str], program: Program) -> Contestant:
    """ptfuzz on Debian's binary."""
    target = [f"/usr/bin/{program.name}", *program.arguments]
    identity = " ".join([digest_of_files(ptfuzz), *arguments])
    return Contestant(label, [str(ptfuzz), *arguments], target, True, identity)


def frozen(ptfuzz: Path, folder: Path) -> Path:
    """A copy of `ptfuzz` in `folder`, which a rebuild during a long run cannot change."""
    copy = folder / digest([os.fsencode(ptfuzz)]) / "ptfuzz"
    if not copy.exists():
        copy.parent.mkdir()
        shutil.copy(ptfuzz, copy)
    return copy
