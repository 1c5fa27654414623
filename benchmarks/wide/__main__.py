"""Times every command and API function beside the lines that a user would write instead.

Each case runs on an input and on one a tenth as large. Times are CPU seconds on one thread. A
function is timed in this process, after a warm-up, and its memory is what the peak grows by.
A command is timed as a whole process, and its memory is that process's peak. It needs Linux.
"""

import argparse
import cProfile
import os
import pstats
import sys
import tempfile
import warnings
from contextlib import chdir
from dataclasses import dataclass
from importlib import import_module

from timing import Case, Cost, cost_of

FAMILIES = ("scalars", "ops", "checks", "comparisons", "casts", "files", "models")
MOST_GROWTH = 12
HEADER = (
    "| Case | n | Seconds | Peer's | Ratio | Growth | MB at n/10 | MB | Peer's | Outcome | Target |"
    "\n|---|--:|--:|--:|--:|--:|--:|--:|--:|---|---|"
)


@dataclass(frozen=True)
class Row:
    case: Case
    tenth: Cost
    whole: Cost
    peer: Cost

    @property
    def growth(self):
        return self.whole.seconds / self.tenth.seconds

    @property
    def time_over_target(self):
        return self.whole.seconds / self.case.target.seconds_beside(self.peer.seconds)

    @property
    def gap(self):
        """Above 1, a target is missed by this factor."""
        return max(self.time_over_target, self.growth / MOST_GROWTH)

    @property
    def misses(self):
        return [
            *(["stopped"] if self.whole.was_stopped else []),
            *([f"{self.time_over_target:.1f} x too slow"] if self.time_over_target > 1 else []),
            *(["grows too fast"] if self.growth > MOST_GROWTH else []),
        ]

    def __str__(self):
        cells = (
            self.case.name,
            f"{self.case.size:,}",
            f"{self.whole.seconds:.3f}",
            f"{self.peer.seconds:.4f}",
            f"{self.whole.seconds / self.peer.seconds:,.1f}",
            f"{self.growth:.1f}",
            *(f"{cost.megabytes:.0f}" for cost in (self.tenth, self.whole, self.peer)),
            self.whole.outcome,
            ", ".join(self.misses) or "met",
        )
        return f"| {' | '.join(cells)} |"


def jobs_of(case, size):
    import torch

    torch.manual_seed(0)
    return case.prepare(size)


def measure(case, limit):
    ours, peer = jobs_of(case, case.size // 10)
    if callable(ours):
        # The first call pays for imports and tables.
        cost_of(ours, limit, most_rounds=1)
        cost_of(peer, limit, most_rounds=1)
    tenth = cost_of(ours, limit)
    ours, peer = jobs_of(case, case.size)
    return Row(case, tenth, cost_of(ours, limit), cost_of(peer, limit))


def print_table(cases, limit):
    rows = []
    for case in cases:
        rows.append(measure(case, limit))
        if len(cases) > 1:
            print(rows[-1], file=sys.stderr, flush=True)
    print(HEADER, *sorted(rows, key=lambda row: -row.gap), sep="\n")
    print(f"\n{sum(not row.misses for row in rows)} of {len(rows)} cases meet their targets.")


def print_profile(case):
    warm_up, _ = jobs_of(case, case.size // 10)
    if not callable(warm_up):
        print(f"{case.name} is a whole process, and is not profiled.")
        return
    warm_up()
    ours, _ = jobs_of(case, case.size)
    with cProfile.Profile() as profile:
        ours()
    print(case.name)
    pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(45)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run the cases whose name holds one of these")
    parser.add_argument("--limit", type=int, default=20, help="stop a run after so many seconds")
    parser.add_argument("--profile", action="store_true", help="show where the time goes")
    options = parser.parse_args()
    # The libraries read these when they load.
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    # These slow a process, and users seldom have them.
    os.environ.pop("PYTHONUNBUFFERED", None)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    warnings.simplefilter("ignore")
    cases = [
        case
        for family in FAMILIES
        for case in import_module(family).CASES
        if any(word in case.name for word in options.words or [""])
    ]
    if not cases:
        parser.error("no case has such a name")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        if options.profile:
            for case in cases:
                print_profile(case)
        else:
            print_table(cases, options.limit)


if __name__ == "__main__":
    main()
