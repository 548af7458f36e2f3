"""Small valid inputs for each program, made on the spot."""

import struct
import subprocess
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path

Seeds = dict[str, bytes]

PICTURE = b"P6\n16 16\n255\n" + bytes(
    part for y in range(16) for x in range(16) for part in (16 * x, 16 * y, x * y)
)


def elf_files() -> Seeds:
    """An object file and a shared library."""
    source = b"int total = 3; extern int step(int); int add(int n) { return total += step(n); }"
    small_library = ["-shared", "-fPIC", "-nostdlib", "-s", "-Wl,-z,noseparate-code,-z,norelro"]
    seeds = {}
    with tempfile.TemporaryDirectory() as folder:
        for name, flags in (("object.o", ["-c"]), ("library.so", small_library)):
            path = Path(folder, name)
            subprocess.run(["cc", "-Os", *flags, "-xc", "-", "-o", path], input=source, check=True)
            seeds[name] = path.read_bytes()
    return seeds


def xml_files() -> Seeds:
    """A document with namespaces and one with a DTD."""
    return {
        "namespaces.xml": b'<?xml version="1.0" encoding="UTF-8"?>\n'
        b'<a xmlns="urn:a" xmlns:b="urn:b"><!-- c --><b:d e="f">g &amp; &#104;</b:d><![CDATA[i]]><j/></a>\n',
        "doctype.xml": b"<!DOCTYPE a [<!ELEMENT a (b|c)*><!ELEMENT b (#PCDATA)><!ELEMENT c EMPTY>"
        b'<!ATTLIST b d CDATA "e"><!ENTITY f "g">]>\n<a><b>&f;</b><?h i?><c/></a>\n',
    }


def jpeg_files() -> Seeds:
    """One 16 by 16 picture in three encodings."""
    return {
        f"{mode}.jpg": subprocess.check_output(["cjpeg", f"-{mode}"], input=PICTURE)
        for mode in ("baseline", "progressive", "grayscale")
    }


def json_files() -> Seeds:
    """An object and a stream of values."""
    return {
        "object.json": b'{"a": [1, -2.5e3, true, null], "b": {"c": "d\\n\\u00e9"}}\n',
        "stream.json": b'[[], {}] "a" 17 false\n',
    }


def pcap_files() -> Seeds:
    """A DNS query, a TCP SYN and an ARP request, on Ethernet."""
    source, destination = bytes([192, 0, 2, 1]), bytes([192, 0, 2, 2])
    station = bytes([2, 0, 0, 0, 0, 1])

    def capture(ether_type: int, payload: bytes) -> bytes:
        frame = b"\xff" * 6 + station + struct.pack(">H", ether_type) + payload
        file_header = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 1)
        return file_header + struct.pack("<IIII", 1, 0, len(frame), len(frame)) + frame

    def ipv4(protocol: int, payload: bytes) -> bytes:
        header = struct.pack(">BBHHHBBH", 0x45, 0, 20 + len(payload), 1, 0, 64, protocol, 0)
        return capture(0x0800, header + source + destination + payload)

    query = struct.pack(">6H", 7, 0x0100, 1, 0, 0, 0) + b"\x07example\x03org\0\0\x01\0\x01"
    syn = struct.pack(">HHIIBBHHH", 1025, 80, 1, 0, 0x60, 2, 1024, 0, 0) + b"\x02\x04\x05\xb4"
    arp = struct.pack(">HHBBH", 1, 0x0800, 6, 4, 1) + station + source + bytes(6) + destination
    return {
        "dns.pcap": ipv4(17, struct.pack(">4H", 1025, 53, 8 + len(query), 0) + query),
        "syn.pcap": ipv4(6, syn),
        "arp.pcap": capture(0x0806, arp),
    }


def png_files() -> Seeds:
    """A 4 by 4 picture in true colour with a comment, and one with a palette."""

    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    def picture(colour_type: int, extra: bytes, row: bytes) -> bytes:
        header = chunk(b"IHDR", struct.pack(">IIBBBBB", 4, 4, 8, colour_type, 0, 0, 0))
        pixels = chunk(b"IDAT", zlib.compress((b"\0" + row) * 4))
        return b"\x89PNG\r\n\x1a\n" + header + extra + pixels + chunk(b"IEND", b"")

    return {
        "colour.png": picture(2, chunk(b"tEXt", b"Comment\0a"), bytes(range(12))),
        "palette.png": picture(3, chunk(b"PLTE", bytes(range(12))), bytes(range(4))),
    }


def markdown_files() -> Seeds:
    """A document of blocks and one of inline marks."""
    return {
        "blocks.md": b"# a\n\n> b\n\n- c\n- d\n\n```e\nf\n```\n",
        "inline.md": b"*a* **b** `c` [d](e) <f> &amp;\n",
    }


MAKERS: dict[str, Callable[[], Seeds]] = {
    "readelf": elf_files,
    "xmllint": xml_files,
    "djpeg": jpeg_files,
    "jq": json_files,
    "tcpdump": pcap_files,
    "pngcheck": png_files,
    "cmark": markdown_files,
}


def write(program: str, work: Path) -> Path:
    """Writes the seeds of `program` under `work` and returns their folder."""
    folder = work / "seeds" / program
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in MAKERS[program]().items():
        (folder / name).write_bytes(content)
    return folder
