"""The coefficients of the error bounds of matmul and attention, with where each comes from.

A rounding is the largest relative error of one rounding to f32, which is 2**-24. Errors that add at
random grow with the square root of their number: see Higham and Mary, "A new approach to
probabilistic rounding error analysis" (2019).
"""

# --- Sums in f32 ---

# The n additions of a sum may err by this many times sqrt(n) roundings of the largest partial sum.
# A rounding's rms is at most 0.58 of its largest error, so that is seven standard deviations.
SUM_NOISE_FACTOR: float = 4
# Tensor cores truncate where they should round, so their errors all go one way. Each addition may
# lose this many roundings of the running sum: half a ULP on average, which is at most one rounding.
TRUNCATION_ROUNDINGS: float = 1
# Terms count as equal, and so as making equal errors, if they agree in this many bits. A judgement:
# it is the 11 bits of f16 and tf32, and one more.
EQUAL_TERM_BITS: int = 12

# --- The error of one attention weight, relative to that weight ---

# A score is a sum over the head's features, and may err by this many times sqrt(features) + 1
# roundings of the sum of its terms' magnitudes. Its partial sums are at most half of that sum where
# they cancel, so this matches SUM_NOISE_FACTOR. The 1 is for the scale and the subtracted maximum.
SCORE_NOISE_FACTOR: float = 2
# The row's largest score is subtracted from each, which rounds in proportion to that score. This
# share of the row's largest score error is allowed for it. A judgement: that is one rounding or
# more, since a score's error is at least four.
TOP_SCORE_SHARE: float = 0.25
# The error of exp, in roundings. The function has up to 8. Its argument has up to 2 for each unit
# of its size, and this covers arguments down to -12, below which a weight is too small to count.
EXP_ROUNDINGS: float = 32
# A large additive mask swallows the digits of the score. The sum may err by this many roundings of
# the mask: one each for the addition, log2(e), its product, and the subtracted maximum.
MASK_ROUNDINGS: float = 4

# --- From the errors of the weights to that of a result ---

# The error bound is this many times the L2 norm of the largest errors that the weights can cause. A
# rounding's largest error is 1.73 times its rms, so that is six standard deviations or more.
WEIGHT_ERROR_NORMS: float = 3.5
# But it is at most this many times their sum, which is the worst case to first order. A judgement:
# a quarter is added for the higher orders, which count if the weights have only a few bits.
WEIGHT_ERROR_SUMS: float = 1.25
