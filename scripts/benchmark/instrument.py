"""Builds the installed version of a program from Debian's source with instrumentation."""

import os
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .programs import Harness, Program, Source
from .shell import CHECKOUT, BenchError, failure, install_packages, note, output_of

# Makes the wrapper a plain compiler, for configure scripts that link no instrumented library.
RECIPE_PRELUDE = 'uninstrumented() { AFL_NOOPT=1 "$@"; }\n'


@dataclass(frozen=True)
class Instrumentation:
    """One way to compile: the folder that holds its builds, and the variables that the recipes get."""

    folder: str
    settings: Mapping[str, str]


AFL = Instrumentation(
    "instrumented", {"CC": "afl-clang-fast", "CXX": "afl-clang-fast++", "CFLAGS": "-O2", "AFL_QUIET": "1"}
)
CMPLOG = Instrumentation("cmplog", {**AFL.settings, "AFL_LLVM_CMPLOG": "1"})
LLVM_COV = Instrumentation(
    "llvm-cov",
    {
        "CC": "clang",
        "CXX": "clang++",
        # The counters come from the source, so the optimisation level changes only the speed.
        "CFLAGS": "-O1 -fprofile-instr-generate -fcoverage-mapping",
        "LLVM_PROFILE_FILE": os.devnull,
    },
)


def instrumented(program: Program, work: Path, kind: Instrumentation = AFL) -> Path:
    """The instrumented build of `program`, made now unless `work` has one of the installed version."""
    prefix = work / kind.folder / program.name
    binary = prefix / "bin" / program.name
    provide(binary, program.sources, kind, prefix, work)
    return binary


def persistent(harness: Harness, work: Path) -> Path:
    """A new build of `harness`, whose library is built only when that is missing or out of date."""
    prefix = work / "persistent" / harness.name
    libraries, binary = prefix / "lib/link-flags", prefix / harness.name
    provide(libraries, [harness.library], AFL, prefix, work)
    source = CHECKOUT / f"targets/{harness.name}.c"
    flags = [*AFL.settings["CFLAGS"].split(), f"-I{prefix}/include", f"-L{prefix}/lib"]
    output_of(AFL.settings["CC"], *flags, str(source), f"@{libraries}", "-o", str(binary))
    return binary


def provide(
    product: Path, sources: Sequence[Source], kind: Instrumentation, prefix: Path, work: Path
) -> None:
    """Builds `sources` into `prefix`, unless `product` is there and comes from their installed versions."""
    versions = [installed_version(source) for source in sources]
    stamp = prefix / "versions"
    if product.exists() and stamp.exists() and stamp.read_text().split() == versions:
        return

    needed = {package for source in sources for package in source.build_packages}
    install_packages(["dpkg-dev", "make", *sorted(needed)])
    shutil.rmtree(prefix, ignore_errors=True)
    product.parent.mkdir(parents=True)
    for source, version in zip(sources, versions, strict=True):
        note(f"Building {version} into {prefix}")
        tree = unpack(version, work)
        build(source, kind, tree, prefix)
        shutil.rmtree(tree)
    stamp.write_text("\n".join(versions))


def installed_version(source: Source) -> str:
    """`NAME=VERSION` of the source package that the installed binary came from."""
    pattern = source.installed_file
    if Path(pattern).is_absolute():
        pattern = str(Path(pattern).resolve())
    owner = output_of("dpkg-query", "-S", pattern).partition(": ")[0]
    return output_of("dpkg-query", "-W", "-f", "${source:Package}=${source:Version}", owner)


@cache
def private_apt(work: Path) -> tuple[str, ...]:
    """An apt-get command that sees the source packages of the system's archives, leaving /etc/apt alone."""
    folder = work / "apt"
    (folder / "lists/partial").mkdir(parents=True, exist_ok=True)
    (folder / "cache").mkdir(exist_ok=True)
    line = "deb-src $(REPO_URI) $(RELEASE) $(COMPONENT)"
    archives = {
        entry
        for origin in ("Debian", "Ubuntu")
        for entry in output_of(
            "apt-get", "indextargets", "--format", line, "Created-By: Packages", f"Origin: {origin}"
        ).splitlines()
    }
    if not archives:
        raise BenchError("apt knows no Debian or Ubuntu archive; run `apt-get update` as root first")
    (folder / "sources.list").write_text("\n".join(sorted(archives)) + "\n")
    command = (
        "apt-get",
        f"-oDir::Etc::SourceList={folder}/sources.list",
        "-oDir::Etc::SourceParts=-",
        f"-oDir::State::Lists={folder}/lists",
        f"-oDir::Cache={folder}/cache",
    )
    output_of(*command, "update")
    return command


def unpack(version: str, work: Path) -> Path:
    """Fetches the source package `NAME=VERSION` and returns its patched tree."""
    name = version.partition("=")[0]
    folder = work / "sources" / name
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    apt_get = private_apt(work)
    try:
        output_of(*apt_get, "source", "--only-source", version, cwd=folder)
    except BenchError as error:
        raise BenchError(f"{error}If the archive has dropped {version}, upgrade that package.") from error
    return next(path for path in folder.iterdir() if path.is_dir())


def build(source: Source, kind: Instrumentation, tree: Path, prefix: Path) -> None:
    """Runs the recipe of `source` in `tree`."""
    settings = {
        **kind.settings,
        "MAKEFLAGS": f"-j{len(os.sched_getaffinity(0))}",
        "PREFIX": str(prefix),
    }
    log = tree.parent / "build.log"
    with log.open("w") as sink:
        command = ["sh", "-ec", RECIPE_PRELUDE + source.recipe]
        status = subprocess.call(command, cwd=tree, env=os.environ | settings, stdout=sink, stderr=sink)
    if status != 0:
        raise failure(f"Building {tree.name}", log)
