"""The programs of the sweep, with the commands that a user would type."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Program:
    """A command, and how to get the program and its seeds."""

    package: str
    command: str
    """In shell syntax."""
    recipe: str
    """A shell script that writes seeds to the current folder, from the samples in `$S`."""

    @property
    def name(self) -> str:
        """The executable's name."""
        return self.command.split()[0]


SEED_PACKAGES = ("bzip2", "fonts-dejavu-core", "lame", "zip")
"""What the recipes need besides the programs themselves."""

FONT = "hb-subset /usr/share/fonts/truetype/dejavu/DejaVuSans.ttf AVfi -o a.ttf"
PDF = "qpdf --warning-exit-0 --object-streams=generate $S/page.pdf packed.pdf; cp $S/page.pdf ."

ARCHIVERS = (
    Program("gzip", "gzip -d", "gzip -n <$S/text >a.gz"),
    Program("xz-utils", "xz -dc @@", "xz -0 <$S/text >a.xz; xz --x86 --lzma2=dict=4k <$S/text >b.xz"),
    Program("zstd", "zstd -dc @@", "zstd <$S/text >a.zst"),
    Program("unzip", "unzip -o @@", "(cd $S; zip -qry - tree) >a.zip; zip -qj -Z bzip2 b.zip $S/text"),
    Program("tar", "tar -xvf @@", "tar -b1 -cf a.tar -C $S tree; tar -b1 -H pax -cf b.tar -C $S text"),
    Program("7zip", "7zz t @@", "7zz a a.7z $S/tree; 7zz a -m0=PPMd b.7z $S/text"),
    Program(
        "libarchive-tools",
        "bsdtar -tvf @@",
        "for kind in cpio zip 7z tar.xz tar.bz2; do bsdtar -acf a.$kind -C $S tree; done",
    ),
)

IMAGE_TOOLS = (
    Program(
        "webp", "dwebp @@ -o out.png", "cwebp $S/picture.ppm -o a.webp; cwebp -z 5 $S/picture.ppm -o b.webp"
    ),
    Program(
        "libopenjp2-tools", "opj_decompress -i @@ -o out.ppm", "opj_compress -n 2 -i $S/picture.ppm -o a.jp2"
    ),
    Program("gifsicle", "gifsicle -O2", "convert $S/picture.ppm -colors 16 '(' +clone -flip ')' a.gif"),
    Program(
        "optipng",
        "optipng -out out.png @@",
        "convert $S/picture.ppm a.png; convert $S/picture.ppm -colors 4 -interlace PNG b.png",
    ),
    Program(
        "imagemagick",
        "convert @@ -resize 8x8 ppm:-",
        "for kind in bmp gif jpg png tiff; do convert $S/picture.ppm a.$kind; done",
    ),
    Program(
        "exiv2",
        "exiv2 -pa @@",
        "convert $S/picture.ppm a.jpg; exiv2 -M'set Exif.Image.Make a' -M'set Xmp.dc.title b' a.jpg",
    ),
)

FONT_TOOLS = (
    Program("fontconfig", "fc-scan @@", FONT),
    Program("libharfbuzz-bin", "hb-shape @@ AVfi", FONT),
    Program("woff2", "woff2_decompress @@", f"{FONT}; woff2_compress a.ttf; rm a.ttf"),
)

AUDIO_TOOLS = (
    Program("flac", "flac -dc @@", "flac --no-padding $S/tone.wav -o a.flac"),
    Program("vorbis-tools", "oggdec -o out.wav @@", "oggenc $S/tone.wav -o a.ogg"),
    Program("sox", "sox @@ -n stat", "cp $S/tone.wav .; sox tone.wav -e ima-adpcm adpcm.wav"),
    Program("mpg123", "mpg123 -w out.wav @@", "lame --tt a --add-id3v2 $S/tone.wav a.mp3"),
)

DOCUMENT_TOOLS = (
    Program("poppler-utils", "pdftotext @@ -", PDF),
    Program("qpdf", "qpdf --check @@", PDF),
    Program("mupdf-tools", "mutool draw -o out.png @@", PDF),
    Program("groff-base", "groff -man -Tutf8 @@", "cp $S/page.1 ."),
)

INTERPRETERS = (
    Program("python3", "python3 @@", "cp $S/script.py ."),
    Program("perl", "perl @@", "cp $S/script.pl ."),
    Program("lua5.4", "lua5.4 @@", "cp $S/script.lua ."),
    Program("sqlite3", "sqlite3 test.db", "cp $S/script.sql ."),
)

GO_AND_RUST = (
    Program("shfmt", "shfmt @@", "cp $S/script.sh ."),
    Program("ripgrep", "rg -n -f @@ /usr/share/common-licenses/BSD", "cp $S/patterns ."),
)

PROGRAMS = (*ARCHIVERS, *IMAGE_TOOLS, *FONT_TOOLS, *AUDIO_TOOLS, *DOCUMENT_TOOLS, *INTERPRETERS, *GO_AND_RUST)
