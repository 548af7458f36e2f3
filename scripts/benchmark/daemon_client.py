"""The two ways to test a daemon without ptfuzz: reconnect for each input, or restart it.

Run as process 1 of new network, mount and process namespaces, as `daemons.py` does.
"""

import ast
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

SILENCE = 0.3
"""A message that has had no reply after this many seconds is taken to have none."""

LOST_AFTER = struct.pack("ll", 0, 50_000)
"""A `timeval`."""

PREPARE = """
ip link set lo up
echo 0 >/proc/sys/net/ipv4/tcp_max_tw_buckets
mount -t tmpfs none /run
mkdir /run/upper /run/work /run/cwd
mount -t overlay none -o lowerdir=/var,upperdir=/run/upper,workdir=/run/work /var
"""


@dataclass
class Message:
    """What to send, and whether to wait for an answer."""

    data: bytes
    is_answered: bool = True


def read_conversation(path: Path) -> list[Message]:
    """The quoted lines of a seed, which are Python's byte strings too."""
    lines = path.read_text().splitlines()
    return [Message(ast.literal_eval("b" + line)) for line in lines if line.startswith('"')]


class Daemon:
    """One command line, and the client of its socket."""

    def __init__(self, listen: str, command: list[str]) -> None:
        protocol, port = listen.split(":")
        self.kind = socket.SOCK_STREAM if protocol == "tcp" else socket.SOCK_DGRAM
        self.address, self.command = ("127.0.0.1", int(port)), command

    def start(self) -> None:
        """Does not wait until it is ready."""
        quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
        os.posix_spawn(self.command[0], self.command, {}, file_actions=quiet)

    @staticmethod
    def stop() -> None:
        """Ends every other process of this namespace."""
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(-1, signal.SIGKILL)
            while True:
                os.wait()

    def talk(self, conversation: list[Message], patience: float | None = None) -> None:
        """With `patience`, finds out which messages are answered."""
        with socket.socket(type=self.kind) as client:
            if patience:
                client.settimeout(patience)
            elif self.kind == socket.SOCK_DGRAM:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, LOST_AFTER)
            client.connect(self.address)
            for message in conversation:
                client.send(message.data)
                try:
                    if message.is_answered and not client.recv(1 << 16):
                        return
                except TimeoutError:
                    message.is_answered = False
            if self.kind == socket.SOCK_STREAM:
                with suppress(OSError):
                    client.shutdown(socket.SHUT_WR)
                    while client.recv(1 << 16):
                        pass

    def talk_when_ready(self, conversation: list[Message]) -> None:
        """Knocks until the daemon is there."""
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline:
            # A datagram that comes in the midst of start-up may be dropped.
            with suppress(ConnectionRefusedError, BlockingIOError):
                return self.talk(conversation)
            time.sleep(0.0005)
        raise TimeoutError(f"{self.command[0]} did not open its socket")

    def restart_and_talk(self, conversation: list[Message]) -> None:
        """One fresh run."""
        self.start()
        self.talk_when_ready(conversation)
        self.stop()


def rate(run: Callable[[list[Message]], None], seeds: list[list[Message]], seconds: int) -> float:
    """Runs per second, not counting the time that this interpreter spends outside the kernel."""
    runs, started, own = 0, time.monotonic(), os.times().user
    for seed in cycle(seeds):
        run(seed)
        runs += 1
        if time.monotonic() - started > seconds:
            break
    return runs / (time.monotonic() - started - (os.times().user - own))


def main() -> None:
    """Prints both rates. The arguments are seconds, the seed folder, the socket and the command."""
    if os.getpid() != 1:
        sys.exit("this must be the first process of its namespaces")
    seconds, folder, listen, *command = sys.argv[1:]
    seeds = [read_conversation(path) for path in sorted(Path(folder).iterdir())]
    subprocess.run(["sh", "-ec", PREPARE], check=True)
    os.chdir("/run/cwd")
    daemon = Daemon(listen, command)
    daemon.start()
    daemon.talk_when_ready(seeds[0][:1])
    for seed in seeds:
        daemon.talk(seed, SILENCE)
    reconnecting = rate(daemon.talk, seeds, int(seconds))
    daemon.stop()
    print(json.dumps([reconnecting, rate(daemon.restart_and_talk, seeds, int(seconds))]))


if __name__ == "__main__":
    main()
