"""Seeds, which each program's recipe makes from a few small samples."""

import math
import os
import struct
import tempfile
import wave
from pathlib import Path

from benchmark.seeds import PICTURE
from benchmark.shell import output_of

from .programs import Program

TEXTS = {
    "text": "".join(f"{count} green bottles, hanging on the wall\n" for count in range(10, 0, -1)),
    "tree/folder/file": "some words, and some more words\n",
    "page.1": '.TH A 1\n.SH NAME\na \\- b\n.de X\n.B "\\\\$1"\n..\n.nr n 2*3\n.TP\n.X \\nn\n\\fIc\\fP\n',
    "script.py": "class A:\n    def f(self, n):\n        yield from (i * 1.5 for i in range(n))\n"
    "try:\n    print(f'{list(A().f(3))!r:>20}', {'a': b'b'}, sorted({2, 1}))\nfinally:\n    pass\n",
    "script.pl": 'my %h = (a => 1, b => [2, 3]);\nfor (sort keys %h) { s/(\\w)/\\U$1/; print "$_\\n" }\n'
    'sub f { sprintf "%5.2f", shift() / 3 }\nprint f(2), unpack("H*", pack "nA2", 1, "c");\n',
    "script.lua": "local t = setmetatable({1, 2.5, 'a'}, {__index = function(_, k) return k end})\n"
    "for i, v in pairs(t) do print(i, ('%5s'):format(v):gsub('%d', '<%0>')) end\n"
    "print(pcall(error, t.x), coroutine.wrap(function() coroutine.yield(#t) end)())\n",
    "script.sql": "create table t(a int primary key, b text);\ninsert into t values (1, 'x'), (2, null);\n"
    "create index i on t(b);\nselect a * 2, upper(b), count(*) from t where b like 'x%' group by 1;\n",
    "script.sh": 'f() { echo "${1:-a}" $((2+3)) | cat >b; }\nfor i in 1 2; do\ncase $i in 1) f `c`;; esac\n'
    "done <<E\n$d\nE\n",
    "patterns": "(?i)copy\\w+\n^\\d\\.\\s[A-Z]{1,3}\n\\b(THE|OF)\\b.*,$\n",
}


def pdf_page() -> bytes:
    """One small page with a word and a rectangle."""
    drawing = "BT /F 12 Tf 5 20 Td (Hello) Tj ET 1 0 0 rg 5 5 20 8 re f"
    objects = (
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 50 40]/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>>>",
        f"<</Length {len(drawing)}>>\nstream\n{drawing}\nendstream",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
    )
    body, table = "%PDF-1.4\n", "xref\n0 6\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    return f"{body}{table}trailer\n<</Size 6/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF\n".encode()


def write_samples(folder: Path) -> None:
    """Writes what the recipes start from."""
    (folder / "tree/folder").mkdir(parents=True)
    (folder / "tree/link").symlink_to("folder/file")
    for name, text in TEXTS.items():
        (folder / name).write_text(text)
    (folder / "picture.ppm").write_bytes(PICTURE)
    (folder / "page.pdf").write_bytes(pdf_page())
    with wave.open(str(folder / "tone.wav"), "wb") as tone:
        tone.setparams((1, 2, 8000, 0, "NONE", ""))
        tone.writeframes(b"".join(struct.pack("<h", int(9000 * math.sin(at / 3))) for at in range(400)))


def write(program: Program, work: Path) -> Path:
    """Makes the seeds of `program` under `work`, unless they are there, and returns their folder."""
    folder = work / "seeds" / program.name
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=work) as scratch:
            samples, made = Path(scratch, "samples"), Path(scratch, "seeds")
            write_samples(samples)
            made.mkdir()
            output_of("sh", "-ec", f"S=../samples; {program.recipe}", cwd=made)
            os.rename(made, folder)
    return folder
