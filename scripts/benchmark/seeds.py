"""Small valid inputs for each program, made on the spot."""

import bz2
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


def tiff_files() -> Seeds:
    """The picture in three encodings."""
    seeds = {}
    with tempfile.TemporaryDirectory() as folder:
        for codec in ("none", "lzw", "packbits"):
            path = Path(folder, f"{codec}.tif")
            subprocess.run(["ppm2tiff", "-c", codec, path], input=PICTURE, check=True)
            seeds[path.name] = path.read_bytes()
    return seeds


def gif_files() -> Seeds:
    """The picture in eight colours, and one transparent dot with a comment."""
    pixels = PICTURE[-16 * 16 * 3 :]
    screen = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0x80, 0, 0) + b"\0\0\0\xff\xff\xff"
    extensions = b"!\xf9\x04\x01\0\0\0\0" + b"!\xfe\x01a\0"
    dot = b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\x02\x02\x44\x01\0"
    return {
        "picture.gif": subprocess.check_output(["gif2rgb", "-1", "-c", "3", "-s", "16", "16"], input=pixels),
        "dot.gif": screen + extensions + dot + b";",
    }


def bzip2_files() -> Seeds:
    """A text with the default block size, and runs of bytes with the smallest."""
    return {
        "text.bz2": bz2.compress(b"some words, and some more words\n" * 3),
        "runs.bz2": bz2.compress(b"".join(bytes([value]) * value for value in range(12)), 1),
    }


def exif_files() -> Seeds:
    """A photograph with a maker, an orientation, an exposure time and a latitude, in each byte order."""
    photograph = jpeg_files()["grayscale.jpg"]

    def tagged(order: str, mark: bytes) -> bytes:
        def directory(*tags: tuple[int, int, int, bytes]) -> bytes:
            entries = b"".join(struct.pack(f"{order}HHI4s", *tag) for tag in tags)
            return struct.pack(f"{order}H", len(tags)) + entries + bytes(4)

        def long(*values: int) -> bytes:
            return struct.pack(f"{order}{len(values)}I", *values)

        # After the header come directories of four tags, one and two, and then the fractions.
        camera_at, place_at, fractions_at = 62, 80, 110
        parts = [
            directory(
                (0x010F, 2, 4, b"abc"),
                (0x0112, 3, 1, struct.pack(f"{order}H", 6)),
                (0x8769, 4, 1, long(camera_at)),
                (0x8825, 4, 1, long(place_at)),
            ),
            directory((0x829A, 5, 1, long(fractions_at))),
            directory((1, 2, 2, b"N"), (2, 5, 3, long(fractions_at + 8))),
            long(1, 60, 51, 1, 30, 1, 0, 1),
        ]
        exif = b"Exif\0\0" + mark + long(8) + b"".join(parts)
        return photograph[:2] + struct.pack(">HH", 0xFFE1, len(exif) + 2) + exif + photograph[2:]

    return {"intel.jpg": tagged("<", b"II*\0"), "motorola.jpg": tagged(">", b"MM\0*")}


def html_files() -> Seeds:
    """A page of text, and one with a table and a form."""
    head = b"<!DOCTYPE html>\n<html><head><title>a</title></head><body>"
    return {
        "text.html": head
        + b'<h1>b</h1><p class="c">d &amp; <a href="e">f</a><br></p><!-- g --></body></html>\n',
        "table.html": head
        + b'<table><tr><td>b</td></tr></table><form><input name="c"></form></body></html>\n',
    }


def lzh_files() -> Seeds:
    """An archive of one small file for each of three methods."""

    def archive(method: bytes, packed: bytes, content: bytes) -> bytes:
        crc = 0
        for byte in content:
            crc ^= byte
            for _ in range(8):
                crc = crc >> 1 ^ 0xA001 * (crc & 1)
        header = struct.pack("<5sIIIBB2pH", method, len(packed), len(content), 0x50210000, 0x20, 0, b"a", crc)
        return bytes([len(header), sum(header) % 256]) + header + packed + b"\0"

    # A block of nine symbols, whose three Huffman tables each hold a single code.
    block = int(f"{9:016b}{0:010b}{ord('a'):018b}{0:012b}", 2).to_bytes(7, "big")
    return {
        "stored.lzh": archive(b"-lh0-", b"some text\n", b"some text\n"),
        "larc.lzh": archive(b"-lz5-", b"\x07abc\xee\xf3", b"abc" * 3),
        "huffman.lzh": archive(b"-lh5-", block, b"a" * 9),
    }


def device_trees() -> Seeds:
    """A board with a bus, and one with reserved memory and a reference."""
    sources = {
        "bus.dtb": b'/ { model = "a"; #address-cells = <1>; #size-cells = <1>;'
        b' b@10 { compatible = "c", "d"; reg = <0x10 4>; e = [01 02 03]; }; };',
        "reference.dtb": b'/memreserve/ 0x1000 0x100; / { chosen { bootargs = "a"; };'
        b" b: c { #clock-cells = <0>; }; d { clocks = <&b>; }; };",
    }
    return {
        name: subprocess.check_output(["dtc", "-I", "dts", "-O", "dtb"], input=b"/dts-v1/; " + source)
        for name, source in sources.items()
    }


def javascript_files() -> Seeds:
    """A script of functions and loops, and one of strings and objects."""
    return {
        "loop.js": b"function f(n) { return n < 2 ? 1 : n * f(n - 1); }\n"
        b"for (var i = 0, a = []; i < 4; i++) a.push(f(i) / 2);\nprint(a.sort().join());\n",
        "object.js": b'var o = {a: "b c".replace(/(\\w) /g, "$1"), d: [null, true]};\n'
        b"try { throw JSON.stringify(o); } catch (e) { print(typeof e, e.length); }\n",
    }


def rtf_files() -> Seeds:
    """A document with fonts and colours, and one with a table."""
    return {
        "text.rtf": rb"{\rtf1\ansi{\fonttbl{\f0\fswiss Arial;}}{\colortbl;\red255\green0\blue0;}"
        rb"\f0\fs24 a {\b b} {\cf1\i c}\'e9\par}",
        "table.rtf": rb"{\rtf1\ansi{\info{\title a}}"
        rb"\trowd\cellx900\cellx1800\intbl b\cell c\cell\row\pard d}",
    }


MAKERS: dict[str, Callable[[], Seeds]] = {
    "readelf": elf_files,
    "xmllint": xml_files,
    "djpeg": jpeg_files,
    "jq": json_files,
    "tcpdump": pcap_files,
    "pngcheck": png_files,
    "cmark": markdown_files,
    "tiffinfo": tiff_files,
    "gif2rgb": gif_files,
    "xmlwf": xml_files,
    "bzip2": bzip2_files,
    "jhead": exif_files,
    "tidy": html_files,
    "lhasa": lzh_files,
    "dtc": device_trees,
    "mujs": javascript_files,
    "unrtf": rtf_files,
}


def write(program: str, work: Path) -> Path:
    """Writes the seeds of `program` under `work` and returns their folder."""
    folder = work / "seeds" / program
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in MAKERS[program]().items():
        (folder / name).write_bytes(content)
    return folder
