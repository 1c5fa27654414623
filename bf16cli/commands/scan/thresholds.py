"""The numbers that decide the findings of `scan`, and which errors lead its report.

The measurements on "normal data" are of a 512 x 512 matrix of standard normal values, in the fp8,
MX and NVFP4 formats under every scale rule.

tests/commands/scan/test_thresholds.py holds each to a case whose answer changes if it moves.
"""

# What harms a tensor in a scaled format (findings.py)

# Outliers are the cause if over this share of its values become zero in blocks that are mostly
# zeroed. Normal data reached 0.007% (mxfp4 under `ceil`).
MAX_CRUSHED_SHARE: float = 0.01
# Underflow is the cause if over this share of its values become zero. Normal data reached 17%
# (mxfp4 under `ceil`).
MAX_ZERO_SHARE: float = 0.25
# Those two hold for elements of at least this many bits. In int4_row, 17% of normal data become
# zero, but in int3_g128 31% do, and in int2_g128 64%.
MIN_BITS_TO_KEEP_VALUES: int = 4
# Clipping is the cause if it makes over this share of the squared error. That is twice the 20% that
# normal data reached (mxfp8 under `floor`).
MAX_CLIPPING_SHARE: float = 0.4

# Findings (findings.py, effect.py)

# MX formats have a choice of scale rules, so their clipping is reported from this share of the
# squared error. Below it, a rule that never clips could lower the error by only 0.5%.
MIN_MX_CLIPPING_SHARE: float = 0.01
# Subnormal values are reported from this share. The tail of any healthy tensor has a few: normal
# weights with a deviation of 0.02 have 0.24% in f16.
MIN_SUBNORMAL_SHARE: float = 0.01
# Blocks are short if their scales take over this many bits a value, and twice what a full block's
# do. It is twice the most that a full block of floats takes, which is NVFP4's 8 bits for 16 values.
MAX_SCALE_BITS: float = 1
# An update is lost from this relative L2 error. A judgement: it is six times the 0.0017 that
# rounding normal steps to bf16 costs, which training commonly accepts of its gradients.
MIN_UPDATE_ERROR: float = 0.01
# Outliers hide a format's error if that of the other values is over this many times that of all.
# The outliers then make up over half of the squared norm, since 1 - 1 / 1.5^2 is 56%.
MAX_ERROR_RATIO_WITHOUT_OUTLIERS: float = 1.5

# The worst tensor in a list of formats (ranking.py)

# Its error is given beside the median if it is over this many times as large, and so has lost one
# more bit. In SmolLM2-135M, whose figures are in docs/scan.md, the worst is within 7%.
FAR_ABOVE_MEDIAN: float = 2
# That error must also be over half of bf16's epsilon, the most that bf16 costs a single value.
MIN_NOTABLE_ERROR: float = 2.0**-8
