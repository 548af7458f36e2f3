"""Tests of the arithmetic behind the tables."""

import io
import math
import unittest
from contextlib import redirect_stdout
from pathlib import Path

from .judge import Coverage, split_by_moment
from .series import Series, verdict
from .tables import print_duel
from .trial import Result


def series(*curves: tuple[int, int, int], core_share: float = 1) -> Series:
    """Trials that were judged at 0, 10 and 100 seconds."""
    return Series([Result(Coverage((0, 10, 100), curve, 1, 0), core_share, {}) for curve in curves])


class Figures(unittest.TestCase):
    def test_a_file_counts_from_the_first_moment_at_or_after_its_time(self) -> None:
        files = [Path(f"id:000001,time:{time},execs:9") for time in (0, 1, 1000, 1001, 2001)]
        self.assertEqual(split_by_moment(files, (0, 1, 2)), [files[:1], files[1:3], files[3:4]])

    def test_ranges_that_touch_are_a_tie(self) -> None:
        low, middle, high = (series((1, 1, least), (1, 1, least + 2)) for least in (3, 5, 6))
        self.assertEqual(verdict(middle, low), "tie")
        self.assertEqual(verdict(high, low), "ahead")
        self.assertEqual(verdict(low, high), "behind")

    def test_a_starved_peer_gives_no_win(self) -> None:
        self.assertEqual(verdict(series((1, 5, 9)), series((1, 2, 3), core_share=0.5)), "starved")

    def test_a_goal_is_reached_when_it_is_equalled(self) -> None:
        self.assertEqual(series((1, 5, 9), (1, 4, 5), (1, 2, 4)).times_to_reach(5), [10, 100, math.inf])

    def test_the_median_counts_programs_that_never_reach_the_peer(self) -> None:
        curves = {"early": (1, 9, 9), "late": (1, 2, 6), "never": (1, 2, 3)}
        results = {name: {"a": series(curve), "b": series((1, 2, 5))} for name, curve in curves.items()}
        with redirect_stdout(io.StringIO()) as printed:
            print_duel(results, "a", "b", 100, None)
        cells = [cell.strip() for cell in printed.getvalue().splitlines()[-1].split("|")]
        self.assertEqual(cells[4:7], ["+20.0%", "2 ahead, 1 behind", "100 s, 100.0% of the time"])
