"""Draws a terminal's cells. Boxes and bars are shapes, so that they join up in any font."""

from collections import defaultdict
from html import escape
from itertools import groupby

from .grid import Grid, Style

WIDTH, HEIGHT, MARGIN = 8, 16, 12
BACKGROUND, FOREGROUND, FAINT = "#15181e", "#dde1e7", "#7d8590"
PALETTE = {1: "#f47067", 2: "#6bc46d", 3: "#daaa3f", 4: "#539bf5", 6: "#39c5cf"}
BLOCKS = "▁▂▃▄▅▆▇█"
# From the middle of the cell.
LINES = {
    "─": "m-4 0h8",
    "│": "m0 -8v16",
    "╭": "m0 8v-4q0 -4 4 -4",
    "╮": "m0 8v-4q0 -4 -4 -4",
    "╰": "m0 -8v4q0 4 4 4",
    "╯": "m0 -8v4q0 4 -4 4",
}


def colour_of(style: Style) -> str:
    """The ink of a cell."""
    if style.colour is not None:
        return PALETTE[style.colour]
    return FAINT if style.dim else FOREGROUND


def draw(grid: Grid) -> str:
    """The whole picture."""
    strokes: dict[str, str] = defaultdict(str)
    fills: dict[str, str] = defaultdict(str)
    texts = []
    for row, cells in enumerate(grid):
        x, y = MARGIN, MARGIN + row * HEIGHT
        for (shape, style), group in groupby(
            cells, lambda cell: (cell[0] * (not cell[0].isascii()), cell[1])
        ):
            text, ink = "".join(character for character, _ in group), colour_of(style)
            length = len(text) * WIDTH
            if shape == "─":
                strokes[ink] += f"M{x} {y + HEIGHT // 2}h{length}"
            elif shape in LINES:
                for left in range(x, x + length, WIDTH):
                    strokes[ink] += f"M{left + WIDTH // 2} {y + HEIGHT // 2}{LINES[shape]}"
            elif shape == "━":
                fills[ink] += f"M{x} {y + HEIGHT // 2 - 2}h{length}v4h-{length}z"
            elif shape and shape in BLOCKS:
                fills[ink] += f"M{x} {y + HEIGHT}h{length}v-{(BLOCKS.index(shape) + 1) * 2}h-{length}z"
            elif text.strip():
                if style.reverse:
                    fills[ink] += f"M{x} {y}h{length}v{HEIGHT}h-{length}z"
                    ink = BACKGROUND
                weight = ' font-weight="bold"' * style.bold
                left, words = x + length - len(text.lstrip()) * WIDTH, text.strip()
                place = f'x="{left}" y="{y + 12}" textLength="{len(words) * WIDTH}"'
                texts.append(
                    f'<text {place} fill="{ink}"{weight} xml:space="preserve">{escape(words)}</text>'
                )
            x += length
    width, height = len(grid[0]) * WIDTH + 2 * MARGIN, len(grid) * HEIGHT + 2 * MARGIN
    font = 'font-family="DejaVu Sans Mono, Menlo, Consolas, monospace" font-size="13.3"'
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>',
        f'<rect width="{width}" height="{height}" rx="8" fill="{BACKGROUND}"/>',
        *(f'<path fill="none" stroke="{ink}" d="{path}"/>' for ink, path in strokes.items()),
        *(f'<path fill="{ink}" d="{path}"/>' for ink, path in fills.items()),
        *texts,
        "</svg>\n",
    ]
    return "\n".join(parts)
