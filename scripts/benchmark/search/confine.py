"""A sandbox for the instrumented builds, which get hostile input outside ptfuzz's own."""

import os
from pathlib import Path

# Root can still change its user, so that tcpdump does the same work as it does under ptfuzz, and can still
# read a checkout in another user's home.
ROOT_KEEPS = ("CAP_SETUID", "CAP_SETGID", "CAP_DAC_OVERRIDE")


def confined(folder: Path) -> list[str]:
    """The start of a command that can write only in `folder` and has no network."""
    kept = [word for name in ROOT_KEEPS for word in ("--cap-add", name)] if os.geteuid() == 0 else []
    return [
        *("bwrap", "--die-with-parent", "--unshare-pid", "--unshare-net", "--unshare-ipc"),
        *("--cap-drop", "ALL", *kept),
        *("--ro-bind", "/", "/", "--dev", "/dev", "--proc", "/proc"),
        *("--bind", str(folder), str(folder), "--chdir", str(folder), "--"),
    ]
