"""The numbers that decide the verdict on a quantised checkpoint.

A plain checkpoint is judged by the thresholds of `check`. The measurements below were made on 28
layers of SmolLM2-135M, in fp8, MX, NVFP4 and GGUF's types. The "explained error" of a part is that
of a plain cast of the original to the same format.

tests/commands/compare/test_thresholds.py holds each to a case whose answer changes if it moves.
"""

import math

# The explained error (quantised/plain_cast.py, format_cost.py)

# It is at least this many epsilons of the weights, even where a plain cast was lucky. That is the
# rms error of rounding values whose sizes are spread evenly on a logarithmic scale.
ROUNDING_COST: float = math.sqrt(3 / (8 * math.log(2)) / 12)
# A row far smaller than its neighbours is given this share of the median row's squared error. If
# they share a scale, its error is about theirs, and half of that is a judgement.
MIN_SHARE_WITH_SHARED_SCALE: float = 1 / 4
# With a scale of its own, it keeps its precision until a library's lower limit on scales takes
# hold. The error of 1/64 of the usual one covers a whole row that is 1/1000 of the others in fp8.
MIN_SHARE_WITH_OWN_SCALE: float = 1 / 4096
# Integers with one scale for the tensor may leave this many bits unused, as ONNX Runtime's
# `reduce_range` does.
UNUSED_INTEGER_BITS: int = 1
# A quantiser that searches for how far to clip a block keeps at least this share of its largest
# magnitude. AutoAWQ's search ends at 0.55.
MIN_SHARE_LEFT_BY_CLIPPING: float = 0.5
# Where a block is wider than this, runs of RUN_LENGTH weights are judged in its place. GGUF's
# superblocks, of 256, are the widest that are not whole rows.
MAX_BLOCK_WIDTH: int = 256
# The size of an MX block, and so one of those for which the limits below were measured. Columns
# are judged only if they are at least as long.
RUN_LENGTH: int = 32

# How many times the explained error a part may have (quantised/parts.py)

# Rounding under other scale rules reached 1.33 for a tensor, 1.9 for a row, and 2.8 for a column.
MAX_TENSOR_RATIO: float = 2.0
MAX_ROW_RATIO: float = 3.0
MAX_COLUMN_RATIO: float = 4.0
# MXFP8 may clip the one large weight of a block by an eighth where a plain cast does not, which is
# 4.7 times its usual error.
MAX_BLOCK_RATIO: float = 5.0
# For a part that is a multiple of the original, as a wrong scale makes it. A judgement: it lies
# above what rows reached, and rounding does not make a multiple.
MAX_RATIO_OF_A_MULTIPLE: float = 2.5
# Up to this, a weight is `close` and not `usual`. The usual scale rules reached 1.04. The MX rule
# `ceil` and GPTQ go beyond it.
MAX_CLOSE_RATIO: float = 1.25
# GPTQ offsets each rounding in other weights. It reached 2.14 for a tensor.
MAX_CALIBRATED_TENSOR_RATIO: float = 2.5
# In integers it reached 3.15 in 56 layers, where a few inputs are massive. The median column had
# at most 1.8, so where that keeps to the limit above, the tensor gets this one: a judgement.
MAX_UNEVEN_TENSOR_RATIO: float = 4.5
# It reached 18 for a row, and 87 for a block.
MAX_CALIBRATED_PART_RATIO: float = 256.0
# With an importance matrix, llama.cpp left blocks at 0.03 to 1.55 times the original, in eight
# types. This lies between that and a scale that is doubled.
MAX_WEIGHTED_FACTOR: float = 1.75

# Whether a part is larger or smaller than the original (quantised/parts.py)

# Chance gives this many standard deviations once in 10^9 parts.
CHANCE_DEVIATIONS: float = 6.0
# A scale that is stored in bf16 moves all its weights alike, by at most bf16's epsilon.
SCALE_ROUNDING: float = 2.0**-7
# Clipping and flushing to zero only shrink a part. A flushed weight shrinks it by its own squared
# error, and a clipped one by more. This many times the squared error is allowed: a judgement.
# A whole weight of integers gets none: GPTQ and AWQ shrank none of 504 by its explained error.
SHRINKAGE_FACTOR: float = 2.0
# That counts the squared error only up to this many times the explained one, or else a large error
# would excuse itself. It covers the 1.33^2 that other scale rules reached.
MAX_SHRINKING_ERROR: float = 2.0
# A part is a multiple of the original if one factor makes over this share of its squared error, and
# over this many weights show the factor. They are judgements, which one clipped weight cannot meet.
MULTIPLE_SHARE: float = 0.9
MULTIPLE_WEIGHTS: float = 4
# A part of integers is shifted if one offset makes over this share of its squared error. A zero
# point that is off by 1 makes 12/13 of it after rounding, and 3/4 where GPTQ has doubled the error.
OFFSET_SHARE: float = 0.75
# A part is unrelated to the original if its best factor is further than this from 1. That of zeros
# or of other weights is 0, so this is halfway.
UNRELATED_FACTOR_GAP: float = 0.5
# "Most" means over this share: of a row's weights, of a tensor's weights, of a squared error, or of
# a checkpoint's quantised tensors.
MAJORITY: float = 0.5

# Calibration (quantised/format_cost.py)

# Rounding never changes a sign. GPTQ does so in over this share of both the rows and the columns,
# which a few bad rows, columns or blocks do not.
CALIBRATED_SIGN_FLIP_SHARE: float = 1 / 8

# Columns with the scales of a wrong group (quantised/misplaced_columns.py)

# So many rows are tried. Chance then moves a squared error by about a tenth.
ROWS_TO_PLACE_COLUMNS: int = 256
# A column is misplaced if another group leaves under this share of its squared error: a judgement,
# at twice that chance.
MAX_MISFIT_LEFT: float = 0.8
# A weight fails if over this share of its columns are. In 252 weights of GPTQ with groups, in 3 and
# 4 bits, at most 0.004 were.
MAX_MISPLACED_SHARE: float = 0.1

# The settings of a GGUF file (gguf_settings.py)

# They are f32, and its rotary tables are computed in f32 by a few steps that each err by 6e-8.
SETTING_TOLERANCE: float = 1e-5

# Tensors that are not quantised (quantised/weight.py)

# How many epsilons they may move. A quantiser may load a model in f16 or in bf16, whatever type it
# then saves. Rounding to bf16 costs a half, and a rounding to f16 before it an eighth of that.
UNQUANTISED_EPSILONS: float = 9 / 16

# Scales that AWQ or SmoothQuant moved (quantised/smoothing.py)

# A norm has changed if one of its weights moved by more than a rounding to bf16 can move it.
MIN_NORM_CHANGE: float = 2.0**-8
# The relative uncertainty of a factor that is read from a norm's weights. Those weights, the factor
# and the product may each have been rounded to bf16, by half of its epsilon.
FACTOR_UNCERTAINTY: float = 1.5 * 2.0**-7
# Fitted factors count only if they leave under this share of the squared error. A judgement: a gain
# of 2% may be noise, and changes no verdict.
MAX_ERROR_LEFT_BY_FACTORS: float = 0.98

# Weights that smoothing has wiped out (quantised/lost_weights.py)

# How many times the explained error a smoothed weight may have. Log-normal factors with a deviation
# of 0.7, which span 50 times, reached 2.7 in MXFP4. In fp8 they cost nothing.
MAX_SMOOTHED_RATIO: float = 4.0
# Smoothing costs 8-bit integers many times their small error. Under this relative error, which is
# about what NVFP4 costs, the weights are still there.
KEPT_ERROR: float = 0.1
# At this relative error, half of the squared norm is gone.
LOST_ERROR: float = 0.5**0.5
# Correct factors cost a 4-bit format a few whole columns, so a lost part counts only if the factors
# span more than this. They are roots of activations, so it takes activations that differ by 2^24,
# as they can without a clamp.
EXTREME_SPAN: float = 2.0**12

# --- Behaviours that are allowed (allowed.py) ---

# The largest rms error of each, as a share of an element's size. One rounding errs by about a fifth
# of its format's epsilon, and independent roundings add as squares. A kernel may err twice as much,
# as beside any baseline.
MAX_NOISE_OF: dict[str, float] = {
    # Two inputs are rounded, to an epsilon of 2^-10 or 2^-7.
    "tf32-inputs": 0.0003,
    "bf16-inputs": 0.0022,
    "cast-inputs": 0.0022,
    # The largest error of a GPU's tanh.
    "approximate-function": 2.0**-16,
    # Four roundings to bf16. Twice that error covers 16 parts that are added in place.
    "split-k-rounded": 0.003,
    # A rounded score of 8 changes its weight by 8 roundings to bf16.
    "scores-rounded": 0.0125,
    # 256 roundings, as of 4,096 terms in tiles of 16, of partial sums that are 0.7 of the total.
    "bf16-accumulator": 0.0175,
    "f16-accumulator": 0.0022,
    # 4,096 terms that are each truncated to 14 bits of the sum.
    "short-accumulator": 0.002,
}
# Tensor cores truncate both inputs to tf32, which makes each 0.35 of an epsilon too small.
TF32_SHRINKAGE: float = 0.7 * 2.0**-10
