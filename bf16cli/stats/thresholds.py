"""The numbers that decide the findings and figures that several commands share.

tests/stats/test_thresholds.py holds each to a case whose answer changes if it moves.
"""

# Damaged results (deviation.py)

# A result is damaged if it is off by at least this share of its reference, and so has at most two
# correct bits. Rounding to e5m2, the coarsest 8-bit float, costs at most half as much.
DAMAGED_ERROR: float = 0.25

# The ranges of the input in which a kernel fails (value_ranges.py)

# Failures more than this many binades apart are reported as different ranges. A judgement: one
# fault still gives one range if it skips a binade, as it may where few inputs lie.
REGION_GAP_BINADES: float = 2

# The typical size of a row's values (typical_size.py)

# A value over this many times the median magnitude is a mask or an outlier. The median magnitude of
# normal data is 0.67 standard deviations, so this is 11 of them. 10^7 values reach about 5.3.
OUTLIER_FACTOR: float = 16
# A shorter row is joined with the next ones. The rms of n normal values has a relative standard
# error of 1/sqrt(2n), which is 18% here.
MIN_ROW_LENGTH: int = 16
# A longer row is measured in runs of this length. By the same formula the error is then 2%, so more
# values would only take time.
MAX_RUN_LENGTH: int = 1024

# Data that was rounded before it was saved (already_rounded.py)

# Evidence is counted in bits. A value that lies on a grid 2^k times as coarse as it need be gives k
# bits. With this many, the chance of a coincidence is 2^-7, which is under 1%.
MIN_EVIDENCE_BITS: int = 7
# Round numbers such as 3000 lie on coarse grids by design, so it takes more to claim that whole
# numbers were rounded. Three times the above is a judgement, which lets a few round sizes pass.
MIN_EVIDENCE_BITS_OF_ROUNDING: int = 21
# Rounding merges neighbouring integers. It shows as repeats if a value occurs this often on
# average, as it does in the first binade whose ULP is 2.
MIN_MEAN_REPEATS: float = 2
# A grid such as 0.25, 0.5, 0.75 uses a format's last bit only in its largest values, where rounded
# measurements use it at every size. So only this share of the values, the smallest, is asked. An
# even grid from zero has a quarter of its values two binades or more below its top.
SMALLEST_SHARE: float = 1 / 4

# Bad scales in a quantised checkpoint (files/quantised/scale_check.py, bad_scales.py)

# f16's largest value. Models are served in f16, so no trained weight comes near it, but a corrupt
# or inverted scale goes past it.
MAX_WEIGHT: float = 65504.0
# f16's least value. A matrix whose weights all lie under it is dead or badly scaled.
MIN_LARGEST_WEIGHT: float = 2.0**-24
# A weight is huge if it is over both of these: this many times the largest weight of a usual block,
# and this size. They are judgements, which pass an outlier of 20 among weights of about 0.02.
HUGE_WEIGHT_FACTOR: float = 2.0**8
MIN_HUGE_WEIGHT: float = 1.0
# One huge weight may be a true outlier, but a wrong scale enlarges its whole block. It is bad if
# over this share of one row of the block is huge. A judgement, between those two cases.
MAX_HUGE_WEIGHT_SHARE: float = 1 / 4
# A scale is tiny if it is at most this many times the usual one. A judgement: a block so small adds
# only 8 units of f32's last place to a sum with a usual one, and so does no work.
TINY_SCALE_FACTOR: float = 2.0**-20
# Tiny blocks may belong to a dead channel if they are a majority of their row or column.
DEAD_LINE_SHARE: float = 1 / 2
# If this share of all blocks lie in such rows or columns, the matrix was pruned, and nothing is
# reported. A judgement, between a few dead rows and a matrix with half of its rows pruned.
COMMONLY_DEAD_SHARE: float = 1 / 3
