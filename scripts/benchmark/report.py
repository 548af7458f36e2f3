"""The results as Markdown tables."""

import statistics
from collections.abc import Iterable, Mapping, Sequence

from .meter import Usage
from .shell import note
from .trials import OURS as OURS
from .trials import Campaign, Replay

LEAST_TRUSTED_SHARE = 0.9

Rates = Mapping[str, Mapping[str, Campaign | Replay]]
"""Results by program, then by entrant."""


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints one table with aligned columns."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n### {title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def note_row(header: Sequence[str], row: Sequence[str]) -> None:
    """Reports one row on stderr, so that a run that is interrupted before its table still tells something."""
    figures = "; ".join(f"{title} = {cell}" for title, cell in zip(header[1:], row[1:], strict=True) if cell)
    note(f"{row[0]}: {figures}")


def print_as_measured(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Notes each row as `rows` yields it, and then prints the table."""
    table = []
    for row in rows:
        note_row(header, row)
        table.append(row)
    print_table(title, header, table)


def comparison(results: Rates, *, as_time: bool) -> tuple[list[str], list[list[str]]]:
    """The header, and for each program each entrant's speed and how many times faster ptfuzz is.

    A last row has the medians of those ratios, each over the programs that the peer has run.
    """
    entrants = list(dict.fromkeys(name for row in results.values() for name in row))
    ratios = {
        peer: {program: row[OURS].rate / row[peer].rate for program, row in results.items() if peer in row}
        for peer in entrants
        if peer != OURS and OURS in entrants
    }

    def cell(result: Campaign | Replay) -> str:
        figure = f"{1e6 / result.rate:,.1f}" if as_time else f"{result.rate:,.0f}"
        return figure + doubt(result.usage)

    rows = [
        [
            program,
            *(cell(row[name]) if name in row else "" for name in entrants),
            *(f"{column[program]:.2f}x" if program in column else "" for column in ratios.values()),
        ]
        for program, row in results.items()
    ]
    if ratios:
        medians = [f"{statistics.median(column.values()):.2f}x" for column in ratios.values()]
        rows.append(["median", *[""] * len(entrants), *medians])
    return ["program", *entrants, *(f"speed over {peer}" for peer in ratios)], rows


def print_comparison(title: str, results: Rates, *, as_time: bool) -> None:
    """Prints the `comparison`, and explains any marks in it."""
    print_table(title, *comparison(results, as_time=as_time))
    if any(doubt(result.usage) for row in results.values() for result in row.values()):
        print("\nA percentage is the measured share of the core, where that was low: either other work")
        print("ran there or a process escaped the count. Repeat on an idle machine before quoting these.")


def doubt(usage: Usage) -> str:
    """A mark for a figure whose CPU time does not account for its wall time."""
    return "" if usage.core_share >= LEAST_TRUSTED_SHARE else f" ({usage.core_share:.0%})"


def memory_trend(usage: Usage) -> str:
    """Memory a tenth into the campaign, and at the last reading that cannot have met its shutdown."""
    readings = usage.memory[:-1]
    if not readings:
        return "-"
    return f"{readings[len(readings) // 10] / 2**20:.0f} to {readings[-1] / 2**20:.0f}"


def health(campaigns: Mapping[str, Mapping[str, Campaign]]) -> tuple[list[str], list[list[str]]]:
    """The header, and a row on what each campaign found and how steady it was."""
    columns = {
        "runs": "execs_done",
        "corpus": "corpus_count",
        "stability": "stability",
        "crashes": "saved_crashes",
        "hangs": "saved_hangs",
        "tracer": "tracer",
        "reset": "reset",
    }
    rows = [
        [
            program,
            entrant,
            *(campaign.stats.get(key, "-") for key in columns.values()),
            memory_trend(campaign.usage),
            f"{campaign.usage.core_share:.0%}",
        ]
        for program, row in campaigns.items()
        for entrant, campaign in row.items()
    ]
    return ["program", "fuzzer", *columns, "memory, MiB", "CPU / wall"], rows


def print_ballast(campaigns: Mapping[int, Campaign]) -> None:
    """Prints the speed for each number of megabytes, relative to none."""
    rows = [
        [f"{megabytes} MB", f"{run.rate:,.0f}{doubt(run.usage)}", f"{run.rate / campaigns[0].rate:.2f}x"]
        for megabytes, run in campaigns.items()
    ]
    print_table("Memory that a run hardly writes", ["ballast", "runs per CPU-second", "speed"], rows)
