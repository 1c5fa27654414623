"""The numbers that set an error bound, with where each comes from.

An element's size is its reference, or the typical magnitude in its row if that is larger. An octave
is a factor of two. tests/reference/test_thresholds.py holds each number to a case whose answer
changes if it moves.
"""

# --- Every reference (base.py) ---

# Fewer results than this show neither noise nor bias: by chance, 16 errors all go one way once in
# 2^15 outputs.
FEW_RESULTS: int = 16
# So few results may err by this many epsilons: four roundings, each of half an epsilon at worst. In
# bf16 that is 1.6%, which is also the rtol of torch.testing.assert_close.
EPSILONS_OF_FEW: float = 2
# The mean error, in ULP, that a kernel may have beyond that of the frameworks' kernels. A
# judgement: it is a fifth of the 0.5 that truncation makes.
MAX_BIAS: float = 0.1

# --- A given tensor (tensor.py) ---

# The error that f32 arithmetic can make, as a share of the size. A sum of n terms errs by about
# 2^-24 * sqrt(n) times the norm of its terms, and this is that for n = 65,536.
F32_NOISE: float = 2.0**-16
# Up to this share of the size, such an error is accepted even if no other element shows it, as when
# 1 + erf(x) cancels in GELU's tail. It is 8 roundings to f32 of an x that is 4 times the size.
UNSHOWN_F32_NOISE: float = 2.0**-19
# Rounded intermediate results explain an error of at most this many epsilons of the size. A
# judgement: flash attention and the norms' gradients round a few values that are as large as the
# row's largest, and this is six such roundings at their worst.
MAX_ROUNDING_EPSILONS: float = 3
# In f32 they explain this share of the size, which a gradient or an interpolation may need. It is
# an eighth of the 2^-10 that an input loses if it is cut to tf32, so that such a cut still fails.
MAX_F32_ROUNDING: float = 2.0**-13
# A row that is small because it cancels errs as much as the large rows, but by no more than this
# share of its own size. A judgement: a row that was never written errs by the whole of it.
MAX_SMALL_ROW_ERROR: float = 1 / 2
# In the test for a bias, a row counts as no smaller than this share of a large row. A judgement:
# ordinary rows differ by less, and a smaller one may have cancelled.
SMALL_ROW_SHARE: float = 1 / 4
# The size of a large row is this quantile of the rows' sizes. A judgement: of the 32 rows that are
# read, it leaves out the three largest, which may be outliers.
LARGE_ROW_QUANTILE: float = 0.9
# A row under this share of a large row's size is a sum that is 0 but for the noise of f64. That
# noise is 2^-53 * sqrt(n) for n terms, so this covers 2^26 terms.
F64_NOISE: float = 2.0**-40
# With fewer rows than this, no row counts as large and no column as an outlier. A judgement: the
# rms of 8 normal values is still uncertain by 25%, or 1 / sqrt(2 * 8).
MIN_ROWS: int = 8
# A part of the output is called misplaced only if it errs by this share of its values. A judgement:
# the logits of a whole model in bf16 err by about half as much.
MIN_REGION_ERROR: float = 1 / 16
# If under this share of an f32 output differs from a narrow reference, it is a widened copy, as a
# decoder's is, and the two were not swapped. A judgement: computed f32 values nearly all differ.
MAX_MISMATCHES_OF_COPY: float = 1 / 2

# --- The noise that an output shows (noise.py) ---

# An element is large if its reference lies within this many octaves of its size. Of normal values,
# 62% lie within one.
LARGE_OCTAVES: int = 1
# A large element may err so many times as much as each quantile of the errors. For normal errors
# that is 31 and 21 standard deviations. The margin is for long tails: PyTorch's gradient of
# log_softmax needs about half of it.
TIMES_THE_QUANTILES: dict[float, float] = {0.95: 16, 0.99: 8}
# A small element may err this many times as much as the worst of the next larger elements, of which
# this many are asked. The worst of 256 normal errors is about 3 standard deviations and that of 100
# million is 6, so 2 would do for normal errors. The rest is for longer tails.
TIMES_THE_LARGER: float = 4
LARGER_ELEMENTS: int = 256
# In a small output only this share of the elements is asked, but at least FEW_RESULTS. A judgement:
# more would take in the large elements, whose errors are mostly their own rounding.
LARGER_SHARE: float = 1 / 4
# In f32 all errors may be this many times larger. A judgement: no last rounding hides that some
# rows cancel more than others, so the errors have longer tails.
F32_TAIL_FACTOR: float = 8
# By chance, a share of about 2^-k of the elements lie k octaves under their size. If there are this
# many times as many, and this many more, they are small by nature, as a detector's scores are
# beside its boxes. Both are judgements, and the second is for counts that are near zero.
TIMES_CHANCE: float = 4
MORE_THAN_CHANCE: int = 2
# To such elements, those over this many octaves larger say nothing by an error that is only their
# own rounding. A judgement: it is a factor of 16, the same that makes a value an outlier.
UNRELATED_OCTAVES: int = 4

# --- A given tensor and a baseline (baseline.py) ---

# An element may err this many times as much as the baseline's worst, each in proportion to its
# size. FlashAttention's tests allow twice, which fails about one correct kernel in a hundred.
TIMES_THE_BASELINE: float = 3
# A baseline with a larger relative L2 error is refused. An output may err twice as much as its
# baseline, so from 0.5 on an output of zeros would pass. The rest is a margin for chance.
MAX_BASELINE_ERROR: float = 0.4
# A baseline may be infinite only where the reference is over this share of the format's largest
# value. A judgement: an error under MAX_BASELINE_ERROR cannot double a value.
MIN_OVERFLOWING_SHARE: float = 1 / 2
# The mean error that a kernel may have, as a share of the baseline's error. One rounding early in a
# deep computation moves the whole result: the gradients of SmolLM2's weights need up to 0.14.
MAX_BIAS_BESIDE_BASELINE: float = 0.25

# --- A formula (formula/error_bound.py) ---

# A variance that cancels can give any result, so in a softmax or a norm no framework's formula
# excuses an error over this many epsilons of the row's largest result. JAX's worst is 2.6.
MAX_ROW_EPSILONS: float = 6

# --- A matmul or an attention (contraction.py) ---

# The error bound is at least this many standard deviations of a correct kernel's error. It is 3.5
# times the norm of the largest rounding errors, and each of those is 1.73 times its own rms.
SIGMAS_IN_BOUND: float = 6
# A fault model's prediction may miss by this many times the larger of the error bound and a ULP:
# once for the kernel's own rounding, and once for that of the replay.
REPLAY_NOISE: float = 2
# A query that sees no key may give the mean of V to within this many epsilons of it, and this much
# more. Both are judgements: the first is for a rounded weight, sum and result, and the second for
# the f32 noise of a mean of values of size 1 that cancels.
MEAN_OF_V_EPSILONS: float = 4
MEAN_OF_V_NOISE: float = 2.0**-20
# A kernel with a known behaviour may err this many times as much as the worst of 2,048 replayed
# results. Of so many normal errors the worst is 3.5 standard deviations, and of 10^10 it is 6.5.
TIMES_THE_REPLAY: float = 2
# Split-K may add up to this many parts in the output's format. A judgement: more make a narrow
# accumulator, and the error grows with the root of their number.
MAX_SPLIT_PARTS: int = 16
# Each such part has at least this many terms. A judgement: a sum that is rounded after each tile of
# 16 to 64 terms is a narrow accumulator too.
MIN_SPLIT_TERMS: int = 128
# A wide input counts as fp8 values only if it has this many distinct magnitudes. A judgement:
# signs and small integers are fp8 values too, and e4m3 holds 40 integers from 1 to 128.
MIN_FP8_MAGNITUDES: int = 41
