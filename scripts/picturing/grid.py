"""As much of a terminal as ptfuzz's screen uses."""

import re
from dataclasses import dataclass, replace

from benchmark.shell import BenchError

ENTER, LEAVE = "\x1b[?1049h", "\x1b[?1049l"
TOKEN = re.compile(r"\x1b\[([0-9;?]*)([A-Za-z])|(.)", re.DOTALL)


@dataclass(frozen=True)
class Style:
    """How a cell looks."""

    colour: int | None = None
    bold: bool = False
    dim: bool = False
    reverse: bool = False

    def changed(self, codes: str) -> "Style":
        """After the sequence `ESC [ codes m`."""
        style, numbers = self, [int(code or 0) for code in codes.split(";")]
        while numbers:
            match numbers.pop(0):
                case 0:
                    style = Style()
                case 1:
                    style = replace(style, bold=True)
                case 2:
                    style = replace(style, dim=True)
                case 22:
                    style = replace(style, bold=False, dim=False)
                case 7 | 27 as code:
                    style = replace(style, reverse=code == 7)
                case 38:
                    style, numbers = replace(style, colour=numbers[1]), numbers[2:]
                case 39:
                    style = replace(style, colour=None)
        return style


Grid = list[list[tuple[str, Style]]]


def last_screen(output: str, columns: int, rows: int) -> Grid:
    """The alternate screen as it was when the program left it."""
    if ENTER not in output:
        raise BenchError("the screen never opened; raise --seconds")
    grid = [[(" ", Style())] * columns for _ in range(rows)]
    row, column, style = 0, 0, Style()
    for codes, command, character in TOKEN.findall(output.rpartition(ENTER)[2].partition(LEAVE)[0]):
        if character:
            grid[row][column] = (character, style)
            column += 1
        elif command == "H":
            row, column = (int(number) - 1 for number in codes.split(";"))
        elif command == "m":
            style = style.changed(codes)
    return grid
