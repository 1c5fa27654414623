"""The numbers that decide an answer of `diff`."""

# --- The verdict ---

# Two rows agree in f32 within this share of the noise that the reference has there in bf16. f32
# rounds 65,536 times as finely, which leaves a margin of 256 for other orders of summing and other
# formulas. benchmarks/diffing.py prints how much of it the clean ports use.
SHARE_OF_NOISE: float = 1 / 256
# The least tolerance, for tensors that have hardly been rounded yet: some 100 roundings of f32.
MIN_TOLERANCE: float = 1e-5
# The largest, for a reference that is itself far off: about one rounding of bf16.
MAX_TOLERANCE: float = 2e-3
# B is less precise past this many times A's error, and after a gap its rows may be this many times
# A's noise away. It is the factor that `compare` allows an element beside a baseline.
TIMES_THE_NOISE: float = 3
# The noise of a tensor with fewer values is chance, so that of its parents counts too. Of two
# equally precise tensors with 32 values, one errs three times as much once in 100 million.
FEW_VALUES: int = 32
# The error of a row is mostly one shift, so that of fewer rows than this is chance too. They may
# err `ROW_BY_CHANCE` times as much again. A judgement: the mean of 8 varies a third as much.
FEW_ROWS: int = 8
# Measured on 120 rows of SmolLM2-135M's logits: SDPA's error is from 0.24 to 5.2 times that of
# eager attention, and over 3 times in 6 rows.
ROW_BY_CHANCE: float = 2
# Two weights are one weight with some rows changed if this share of their rows is equal. A
# judgement: a scale that is folded into a part of a fused weight changes a sixth or more.
MIN_EQUAL_ROWS: float = 0.9
# Values are judged apart from those that lie this many empty binades above them, as a mask's do.
# A judgement: a nearer value raises the scale by less than the margin of `TIGHT_SHARE`.
# A row with twice that gap below a large value gets no fingerprint.
CLIFF: int = 4
# They are also judged apart from those that are this many times their median. A judgement: the
# largest of a billion normal values is 9 times the median.
OUTLIER: float = 1024

# --- The place ---

# Narrower rows get no fingerprints. Among a million rows of 2 values, some agree by chance.
MIN_WIDTH: int = 4
# A tensor vouches for all that it came from if it uses under this share of its tolerance: the
# geometric middle between f32's own noise and the tolerance. A slight bug can fade below the
# tolerance many layers on, so any other tensor vouches for only the last `LOOSE_REACH` nodes.
TIGHT_SHARE: float = 1 / 16
# A judgement: about one attention layer with its rotary embedding.
LOOSE_REACH: int = 64
# After a gap, a layer's result that is this near to one of the other side's is its counterpart, and
# so differs from it. Unrelated rows are 1.4 apart, and half of a sum is 0.7 from the whole.
MAX_GAP_OF_COUNTERPARTS: float = 0.35

# --- Memory ---

# While an op is recorded, its shadow, the sorted copy and their differences take this many times
# the size of its result in f32. Counted in the code.
COPIES_OF_A_RESULT: int = 6
