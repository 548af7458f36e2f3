"""The arithmetic behind the tables."""

import unittest
from pathlib import Path

from .meter import Usage
from .report import comparison
from .trials import Replay
from .workers import late_rate


def replay(runs: int) -> Replay:
    """So many runs in one undisturbed second."""
    return Replay(Usage(1, 1, 1, []), runs)


def find(milliseconds: int, runs: int) -> Path:
    """A queue entry's name."""
    return Path(f"id:000001,src:000000,time:{milliseconds},execs:{runs},op:havoc")


class Tables(unittest.TestCase):
    def test_a_peer_is_compared_only_on_the_programs_that_it_ran(self) -> None:
        results = {
            "a": {"ptfuzz": replay(800), "fork": replay(100)},
            "b": {"ptfuzz": replay(600), "fork": replay(100), "loop": replay(1200)},
        }
        header, rows = comparison(results, as_time=False)
        self.assertEqual(header, ["program", "ptfuzz", "fork", "loop", "speed over fork", "speed over loop"])
        self.assertEqual(rows[0], ["a", "800", "100", "", "8.00x", ""])
        self.assertEqual(rows[2], ["median", "", "", "", "7.00x", "0.50x"])

    def test_the_late_rate_leaves_out_a_slow_start(self) -> None:
        slow = [find(moment, moment) for moment in range(0, 3000, 250)]
        fast = [find(moment, 3000 + 5 * (moment - 3000)) for moment in range(3000, 8000, 250)]
        self.assertAlmostEqual(late_rate(fast + slow, 8) or 0, 5000)

    def test_there_is_no_late_rate_without_late_finds(self) -> None:
        self.assertIsNone(late_rate([], 8))
        self.assertIsNone(late_rate([find(moment, moment) for moment in range(100)], 8))
