"""The bench set, and how to build each program from Debian's source.

The builds keep those of Debian's features that change the work done in a run. They link the parser's
library statically, as AFL++'s manual advises, which also makes its forks cheaper.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Source:
    """A source package and the shell commands that build it into `$PREFIX`."""

    installed_file: str
    """A file name pattern whose owning package decides the source and its version."""
    build_packages: tuple[str, ...]
    recipe: str


@dataclass(frozen=True)
class Program:
    """A program to fuzz."""

    name: str
    package: str
    arguments: tuple[str, ...]
    sources: tuple[Source, ...]
    """In build order: libraries first."""


AUTOTOOLS = ("autoconf", "automake", "libtool", "pkg-config")

# The top-level Makefile would build all of BFD, of which readelf needs only the headers.
BINUTILS = Source(
    "/usr/bin/readelf",
    ("bison", "flex", "libzstd-dev", "pkg-config", "zlib1g-dev"),
    """
    part() {
        mkdir -p "build/$1"
        (cd "build/$1" && uninstrumented "../../$1/configure" --disable-shared --disable-werror \
            --with-system-zlib --without-debuginfod --without-msgpack && shift && make "$@")
    }
    part libiberty all
    if [ -d libsframe ]; then part libsframe libsframe.la; fi
    part bfd bfd.h bfdver.h
    part libctf libctf-nobfd.la
    part binutils readelf
    cp build/binutils/readelf "$PREFIX/bin"
    """,
)

LIBXML2 = Source(
    "/usr/bin/xmllint",
    (*AUTOTOOLS, "libicu-dev", "liblzma-dev", "zlib1g-dev"),
    """
    autoreconf -fi
    if ldd /usr/bin/xmllint | grep -q libicu; then icu=--with-icu; else icu=--without-icu; fi
    uninstrumented ./configure --disable-shared --without-python "$icu"
    make xmllint
    cp xmllint "$PREFIX/bin"
    """,
)

LIBJPEG_TURBO = Source(
    "/usr/bin/djpeg",
    ("cmake", "nasm"),
    """
    uninstrumented cmake -B build -DENABLE_SHARED=OFF -DWITH_TURBOJPEG=OFF -DREQUIRE_SIMD=ON
    make -C build djpeg-static
    cp build/djpeg-static "$PREFIX/bin/djpeg"
    """,
)

ONIGURUMA = Source(
    "*/libonig.so.5",
    AUTOTOOLS,
    """
    autoreconf -fi
    uninstrumented ./configure --disable-shared --prefix="$PREFIX"
    make -C src install
    """,
)

JQ = Source(
    "/usr/bin/jq",
    (*AUTOTOOLS, "bison", "flex"),
    """
    autoreconf -fi
    ./configure --disable-shared --disable-docs --disable-valgrind --with-oniguruma="$PREFIX"
    make src/builtin.inc src/version.h
    if grep -q config_opts.inc Makefile; then make src/config_opts.inc; fi
    make jq
    ./jq -n '"a" | test("a")'
    cp jq "$PREFIX/bin"
    """,
)

LIBPCAP = Source(
    "*/libpcap.so.0.8",
    ("bison", "flex"),
    """
    uninstrumented ./configure --disable-shared --prefix="$PREFIX" \
        --disable-dbus --disable-bluetooth --disable-rdma --without-libnl
    make libpcap.a
    make install
    """,
)

TCPDUMP = Source(
    "/usr/bin/tcpdump",
    ("libssl-dev",),
    """
    export PKG_CONFIG_PATH="$PREFIX/lib/pkgconfig" CPPFLAGS="-I$PREFIX/include" LDFLAGS="-L$PREFIX/lib"
    ./configure --disable-local-libpcap --with-crypto=yes --with-user=tcpdump \
        --without-smi --without-cap-ng
    make tcpdump
    if ldd tcpdump | grep libpcap; then echo "linked the system's uninstrumented libpcap"; exit 1; fi
    cp tcpdump "$PREFIX/bin"
    """,
)

PNGCHECK = Source(
    "/usr/bin/pngcheck",
    ("zlib1g-dev",),
    '$CC $CFLAGS -DUSE_ZLIB pngcheck.c -lz -o "$PREFIX/bin/pngcheck"',
)

CMARK = Source(
    "/usr/bin/cmark",
    ("cmake",),
    """
    uninstrumented cmake -B build -DCMARK_SHARED=OFF -DCMARK_STATIC=ON -DCMARK_TESTS=OFF
    make -C build
    cp build/src/cmark "$PREFIX/bin"
    """,
)

BENCH_SET = (
    Program("readelf", "binutils", ("-a", "@@"), (BINUTILS,)),
    Program("xmllint", "libxml2-utils", ("--noout", "@@"), (LIBXML2,)),
    Program("djpeg", "libjpeg-turbo-progs", ("@@",), (LIBJPEG_TURBO,)),
    Program("jq", "jq", (".", "@@"), (ONIGURUMA, JQ)),
    Program("tcpdump", "tcpdump", ("-nr", "@@"), (LIBPCAP, TCPDUMP)),
)

# Kept for the last run of the search benchmark, to show whether tuning on the bench set carries over.
HELD_OUT = (
    Program("pngcheck", "pngcheck", ("-vv", "@@"), (PNGCHECK,)),
    Program("cmark", "cmark", ("--smart", "@@"), (CMARK,)),
)
