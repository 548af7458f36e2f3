"""The results as Markdown tables."""

import statistics
from collections.abc import Mapping, Sequence

from .meter import Usage
from .trials import Campaign, Replay

OURS = "ptfuzz"
LEAST_TRUSTED_SHARE = 0.9

Rates = Mapping[str, Mapping[str, Campaign | Replay]]
"""Results by program, then by entrant."""


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints one table with aligned columns."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n### {title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) + " |")


def print_comparison(title: str, results: Rates, *, as_time: bool) -> None:
    """Prints each entrant's speed, how many times faster ptfuzz is, and the median of that."""
    entrants = list(next(iter(results.values())))
    peers = [name for name in entrants if name != OURS and OURS in entrants]
    ratios = {peer: [row[OURS].rate / row[peer].rate for row in results.values()] for peer in peers}

    def cell(result: Campaign | Replay) -> str:
        figure = f"{1e6 / result.rate:,.1f}" if as_time else f"{result.rate:,.0f}"
        return figure + doubt(result.usage)

    rows = [
        [program, *map(cell, row.values()), *(f"{ratios[peer][index]:.2f}x" for peer in peers)]
        for index, (program, row) in enumerate(results.items())
    ]
    if peers:
        medians = [f"{statistics.median(ratios[peer]):.2f}x" for peer in peers]
        rows.append(["median", *[""] * len(entrants), *medians])
    print_table(title, ["program", *entrants, *(f"speed over {peer}" for peer in peers)], rows)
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


def print_health(campaigns: Mapping[str, Mapping[str, Campaign]]) -> None:
    """Prints what each campaign found and how steady it was."""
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
    print_table("Campaigns", ["program", "fuzzer", *columns, "memory, MiB", "CPU / wall"], rows)


def print_ballast(campaigns: Mapping[int, Campaign]) -> None:
    """Prints the speed for each number of megabytes, relative to none."""
    rows = [
        [f"{megabytes} MB", f"{run.rate:,.0f}{doubt(run.usage)}", f"{run.rate / campaigns[0].rate:.2f}x"]
        for megabytes, run in campaigns.items()
    ]
    print_table("Memory that a run hardly writes", ["ballast", "runs per CPU-second", "speed"], rows)
