"""The numbers that decide what `trace` says of a quantised model.

tests/commands/trace/test_quantising.py holds each to a case whose answer changes if it moves.
"""

# A KL over fewer rows than this is called rough, and until there are as many, every call of a
# script is examined. In SmolLM2-135M a token's KL has a deviation of 1 to 2 times its mean, so the
# mean of 64 is good to about a fifth.
ENOUGH_ROWS: int = 64
# A call is explained afresh if it has this many times the rows of the one that was. A judgement:
# it keeps the explanations of a growing sequence to a few.
MORE_ROWS_FACTOR: float = 2.0
# The shares explain the error if their sum is within this of 1. In SmolLM2-135M it was within 0.11
# in f32. In bf16, whose own rounding has no share, it was 0.6 for int8_row.
MAX_SHARES_GAP: float = 0.5
# Weights that are not cast, though they are no embedding and were not skipped, are reported from
# this share of the model's. A judgement: at 4 bits, 1% left in 16 adds 3% to the size.
MIN_UNCAST_SHARE: float = 0.01
