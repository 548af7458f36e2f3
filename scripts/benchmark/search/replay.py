"""Runs a command on each file of a folder, and prints how many of the runs a signal ended.

The judge starts this as a script inside its sandbox, which is too slow to set up for each file.
Usage: replay.py FOLDER COMMAND..., with @@ for the input.
"""

import os
import select
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

# Far above either fuzzer's limit, so that a busy machine costs no coverage.
SECONDS_PER_FILE = 5
# One name for all files, since programs parse that too.
INPUT = "input"


def exits(command: Sequence[str]) -> bool:
    """Whether `command` ends by itself, in time and without a crash. Only then does it write a profile."""
    null = subprocess.DEVNULL
    child = subprocess.Popen(command, stdin=null, stdout=null, stderr=null)
    # `wait` with a timeout polls, and its sleeps would take longer than most runs.
    exit_signal = os.pidfd_open(child.pid)
    if not select.select([exit_signal], [], [], SECONDS_PER_FILE)[0]:
        child.kill()
    os.close(exit_signal)
    return child.wait() >= 0


def main() -> None:
    """Uses up the folder."""
    folder, *target = sys.argv[1:]
    command = [INPUT if word == "@@" else word for word in target]
    # A program that changes its user has to share the profile with the runs that end before it does.
    os.umask(0)
    lost = 0
    for path in sorted(Path(folder).iterdir()):
        path.replace(INPUT)
        lost += not exits(command)
    print(lost)


if __name__ == "__main__":
    main()
