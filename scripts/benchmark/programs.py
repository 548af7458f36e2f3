"""The programs of the benchmarks, and how to build each from Debian's source.

The builds keep those of Debian's features that change the work done in a run. They link the parser's
library statically, as AFL++'s manual advises, which also makes its forks cheaper.
"""

from collections.abc import Container, Iterable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Source:
    """A source package and the shell commands that build it into `$PREFIX`."""

    installed_file: str
    """A file name pattern whose owning package decides the source and its version."""
    build_packages: tuple[str, ...]
    recipe: str


@dataclass(frozen=True)
class Harness:
    """A file in `targets/` that does a program's work in AFL++'s persistent mode."""

    name: str
    library: Source
    """Its recipe leaves headers, a static library and `lib/link-flags` in `$PREFIX`."""


@dataclass(frozen=True)
class Program:
    """A program to fuzz."""

    name: str
    package: str
    arguments: tuple[str, ...]
    sources: tuple[Source, ...]
    """In build order: libraries first."""
    harness: Harness | None = None

    @property
    def untouched(self) -> list[str]:
        """The command that runs Debian's own binary."""
        return [f"/usr/bin/{self.name}", *self.arguments]


def names(programs: Iterable[Program]) -> list[str]:
    """As the command line takes them."""
    return [program.name for program in programs]


def named(wanted: Container[str]) -> list[Program]:
    """Those of the bench set and of the others whose names are `wanted`."""
    return [program for program in (*BENCH_SET, *OTHERS) if program.name in wanted]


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

CONFIGURE_LIBXML2 = """
    autoreconf -fi
    if ldd /usr/bin/xmllint | grep -q libicu; then icu=--with-icu; else icu=--without-icu; fi
    uninstrumented ./configure --disable-shared --without-python "$icu"
"""

LIBXML2 = Source(
    "/usr/bin/xmllint",
    (*AUTOTOOLS, "libicu-dev", "liblzma-dev", "zlib1g-dev"),
    f"""{CONFIGURE_LIBXML2}
    make xmllint
    cp xmllint "$PREFIX/bin"
    """,
)

XML_HARNESS = Harness(
    "harness_xml",
    replace(
        LIBXML2,
        recipe=f"""{CONFIGURE_LIBXML2}
        make libxml2.la
        cp -r include "$PREFIX"
        cp .libs/libxml2.a "$PREFIX/lib"
        sed -n 's/^Libs.*: //p' libxml-2.0.pc | sed 's/-L[^ ]*//g' >"$PREFIX/lib/link-flags"
        """,
    ),
)

CONFIGURE_LIBJPEG = "uninstrumented cmake -B build -DENABLE_SHARED=OFF -DWITH_TURBOJPEG=OFF -DREQUIRE_SIMD=ON"

LIBJPEG_TURBO = Source(
    "/usr/bin/djpeg",
    ("cmake", "nasm"),
    f"""{CONFIGURE_LIBJPEG}
    make -C build djpeg-static
    cp build/djpeg-static "$PREFIX/bin/djpeg"
    """,
)

JPEG_HARNESS = Harness(
    "harness_jpeg",
    replace(
        LIBJPEG_TURBO,
        recipe=f"""{CONFIGURE_LIBJPEG}
        make -C build jpeg-static
        install -Dt "$PREFIX/include" jpeglib.h jmorecfg.h build/jconfig.h
        cp build/libjpeg.a "$PREFIX/lib"
        echo -ljpeg >"$PREFIX/lib/link-flags"
        """,
    ),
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

# The codecs of other libraries stay shared and uninstrumented, as zlib and ICU do for xmllint.
TIFF = Source(
    "/usr/bin/tiffinfo",
    ("cmake", *(f"lib{codec}-dev" for codec in ("deflate", "jbig", "jpeg", "lerc", "lzma", "webp", "zstd"))),
    """
    uninstrumented cmake -B objects -DBUILD_SHARED_LIBS=OFF -Dcxx=OFF -Dtiff-opengl=OFF \
        -Dtiff-tests=OFF -Dtiff-contrib=OFF -Dtiff-docs=OFF
    make -C objects tiffinfo
    cp objects/tools/tiffinfo "$PREFIX/bin"
    """,
)

GIFLIB = Source(
    "/usr/bin/gif2rgb",
    (),
    """
    make libgif.a libutil.a
    $CC $CFLAGS gif2rgb.c libutil.a libgif.a -o "$PREFIX/bin/gif2rgb"
    """,
)

EXPAT = Source(
    "/usr/bin/xmlwf",
    AUTOTOOLS,
    """
    cd expat
    ./buildconf.sh
    uninstrumented ./configure --disable-shared --without-docbook CPPFLAGS=-DXML_GE=1
    make -C lib
    make -C xmlwf
    cp xmlwf/xmlwf "$PREFIX/bin"
    """,
)

BZIP2 = Source(
    "*/bin/bzip2",
    (),
    """
    make CC="$CC" CFLAGS="$CFLAGS" libbz2.a
    $CC $CFLAGS bzip2.c libbz2.a -o "$PREFIX/bin/bzip2"
    """,
)

JHEAD = Source(
    "/usr/bin/jhead",
    (),
    """
    make CFLAGS="$CFLAGS"
    cp jhead "$PREFIX/bin"
    """,
)

TIDY = Source(
    "/usr/bin/tidy",
    ("cmake",),
    """
    uninstrumented cmake -B objects -DBUILD_SHARED_LIB=OFF
    make -C objects tidy
    cp objects/tidy "$PREFIX/bin"
    """,
)

LHASA = Source(
    "/usr/bin/lhasa",
    AUTOTOOLS,
    """
    mkdir -p autotools
    autoreconf -fi
    uninstrumented ./configure --disable-shared
    make -C lib
    make -C src
    cp src/lha "$PREFIX/bin/lhasa"
    """,
)

DTC = Source(
    "/usr/bin/dtc",
    ("bison", "flex", "libyaml-dev", "pkg-config"),
    """
    make NO_PYTHON=1 EXTRA_CFLAGS="$CFLAGS -Wno-error" dtc
    cp dtc "$PREFIX/bin"
    """,
)

MUJS = Source("/usr/bin/mujs", (), '$CC $CFLAGS main.c one.c -lm -o "$PREFIX/bin/mujs"')

# The prefix makes it read the installed package's output formats.
UNRTF = Source(
    "/usr/bin/unrtf",
    AUTOTOOLS,
    """
    autoreconf -fi
    uninstrumented ./configure --prefix=/usr
    make -C src unrtf
    cp src/unrtf "$PREFIX/bin"
    """,
)

BENCH_SET = (
    Program("readelf", "binutils", ("-a", "@@"), (BINUTILS,)),
    Program("xmllint", "libxml2-utils", ("--noout", "@@"), (LIBXML2,), XML_HARNESS),
    Program("djpeg", "libjpeg-turbo-progs", ("@@",), (LIBJPEG_TURBO,), JPEG_HARNESS),
    Program("jq", "jq", (".", "@@"), (ONIGURUMA, JQ)),
    Program("tcpdump", "tcpdump", ("-nr", "@@"), (LIBPCAP, TCPDUMP)),
)

# Kept for the last run of the search benchmark, to show whether tuning on the bench set carries over.
HELD_OUT = (
    Program("pngcheck", "pngcheck", ("-vv", "@@"), (PNGCHECK,)),
    Program("cmark", "cmark", ("--smart", "@@"), (CMARK,)),
)

# Chosen before any of them was measured, to show whether speed carries over. Never tune ptfuzz to these.
OTHERS = (
    Program("tiffinfo", "libtiff-tools", ("-D", "@@"), (TIFF,)),
    Program("gif2rgb", "giflib-tools", ("@@",), (GIFLIB,)),
    Program("xmlwf", "expat", ("@@",), (EXPAT,)),
    Program("bzip2", "bzip2", ("-dc", "@@"), (BZIP2,)),
    Program("jhead", "jhead", ("@@",), (JHEAD,)),
    Program("tidy", "tidy", ("@@",), (TIDY,)),
    Program("lhasa", "lhasa", ("t", "@@"), (LHASA,)),
    Program("dtc", "device-tree-compiler", ("-I", "dtb", "-O", "dts", "@@"), (DTC,)),
    Program("mujs", "mujs", ("@@",), (MUJS,)),
    Program("unrtf", "unrtf", ("@@",), (UNRTF,)),
)
