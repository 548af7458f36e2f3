"""Inputs of any size, made quickly."""

import random
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

PCAP_HEADER = struct.pack("<IHHIIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 101)
CODE_ADDRESS = 0x400000
BRANCHES = 1000
SYN, ACK, FIN = 2, 16, 1


def sample_input(number: int, length: int = 100, *, crashes: bool = False) -> bytes:
    """An input on which `targets/crossroads.c` takes an edge that no other number leads to."""
    middle = b"!bug%d" % (number % 8) if crashes else b""
    return number.to_bytes(3, "little") + middle.center(length - 3, b".")


def write_inputs(folder: Path, inputs: Iterable[bytes]) -> None:
    """Writes files that are named as a campaign's are."""
    folder.mkdir(parents=True, exist_ok=True)
    for number, content in enumerate(inputs):
        with open(f"{folder}/id:{number:06},src:000000,time:{number},execs:1,op:havoc,rep:1", "wb") as file:
            file.write(content)


def write_hollow(path: Path, start: bytes, length: int) -> None:
    """Writes `start` and then zeros, which take no room."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(start)
        file.truncate(length)


def branching_code() -> bytes:
    """A loop of conditional branches, each over a `nop`."""
    body = b"\x74\x01\x90" * BRANCHES
    return body + b"\xe9" + struct.pack("<i", -len(body) - 5)


def trace_start() -> bytes:
    """PSB, MODE.Exec for 64 bits, PSBEND, and a TIP.PGE to the code."""
    return b"\x02\x82" * 8 + b"\x99\x01\x02\x23\xd1" + struct.pack("<Q", CODE_ADDRESS)


def write_trace(path: Path, megabytes: int) -> None:
    """Writes a PT trace, six branches to a packet, that like a program's repeats a few dozen paths."""
    short_tnt = bytes(0x80 | byte & 0x7E for byte in range(256))
    packets = random.Random(0).randbytes(5000).translate(short_tnt) * 200
    with path.open("wb") as file:
        file.writelines([trace_start(), *[packets] * megabytes])


def segment(client: int, flags: int, sent: tuple[int, int], payload: bytes, *, reply: bool = False) -> bytes:
    """The pcap record of a TCP segment. `sent` is how far the client and the server have got."""
    step = -1 if reply else 1
    addresses, ports = (0x0A000000 + client, 0xC0000201)[::step], (40000, 80)[::step]
    ip = struct.pack(">BBHIBBHII", 0x45, 0, 40 + len(payload), 0, 64, 6, 0, *addresses)
    tcp = struct.pack(">HHIIBBHI", *ports, *sent[::step], 0x50, flags, 0xFFFF, 0)
    return struct.pack("<4I", 0, 0, 40 + len(payload), 40 + len(payload)) + ip + tcp + payload


def connection(client: int, requests: int, length: int, *, closes: bool = True) -> Iterator[bytes]:
    """The records of a connection whose requests are unlike any other's, and are each answered."""
    request = (b"GET /%d" % client).ljust(length)
    yield segment(client, SYN, (0, 0), b"")
    for done in range(requests):
        yield segment(client, ACK, (1 + done * length, 1 + done * 2), request)
        yield segment(client, ACK, (1 + (done + 1) * length, 1 + done * 2), b"ok", reply=True)
    if closes:
        yield segment(client, ACK | FIN, (1 + requests * length, 1 + requests * 2), b"")


def write_capture(path: Path, connections: Iterable[Iterable[bytes]]) -> None:
    """Writes a pcap file of raw IP."""
    with path.open("wb") as file:
        file.write(PCAP_HEADER)
        for records in connections:
            file.writelines(records)
