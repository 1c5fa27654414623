"""Every number that changes a verdict, its place or its wording, with where it comes from.

A step is the gap between two neighbouring values of the output's format: one ULP.
"""

# --- How much evidence a test needs ---

# The distinct samples that can show a bias or prove a bug. By chance, 19 of 20 errors go one way
# once in 25,000 outputs: 2 * 21 / 2**20.
MIN_SAMPLES: int = 20

# --- Where the failures lie (locate.py, value_classes.py) ---

# The share of a pattern's or a value class's elements that must fail. Half of them may pass by
# luck: the zeros of a ReLU in a tile that was never written, or the ties under a wrong rule.
MIN_FAILING_SHARE: float = 0.3
# If the failures had nothing to do with the pattern or class, at least this many must be expected
# outside it. To see none then has a chance of exp(-10), or 1 in 22,000.
MIN_EXPECTED_OUTSIDE: float = 10
# A pattern is named only if scattered failures would form one as simple with less than this chance.
# It is the usual 1% level of significance.
MAX_PATTERN_CHANCE: float = 0.01
# A run needs this many failures, and a period this many repeats. A judgement: any two indexes have
# a period, and three often do.
MIN_REPEATS: int = 4
# The most runs of indexes on one axis that are listed. A judgement: more do not fit one line.
MAX_RUNS: int = 4
# The most runs of lanes within a period. Lanes that wrap around the period's end make two.
MAX_LANE_RUNS: int = 2
# A more complex pattern is preferred only if it holds at most this share of the simpler one's
# elements. Every second lane is a half, and a little more where the count is odd.
MAX_NARROWER_SHARE: float = 0.55
# From this share on, a part counts as the whole. A judgement: of wrong results, a few are right by
# luck, and "elements 2 to 997" of 1,000 would point at bounds that are not at fault.
NEARLY_ALL: float = 0.9
