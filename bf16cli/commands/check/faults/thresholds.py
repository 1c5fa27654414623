"""Every number that changes which cause is named, or whether a cause fails an output.

The lists of variants that a model tries, such as tile sizes, and the limits on its work stand with
the model.
"""

# --- When a prediction names a cause (evidence.py, diagnose.py) ---

# A prediction must fit this share of the errors to explain, and of the elements that its fault
# affects. It lies halfway between a perfect fit and the half that truncation fits of an output
# which is always one ULP low.
MIN_EXPLAINED: float = 0.75
# The stricter share for a fitted value, for a prediction of positions alone, and for a decisive
# match. A judgement: the best factor fits 82% of an output which is always one ULP low, and the
# true fault misses a few results, since the kernel's f32 arithmetic differs from the replay's.
NEARLY_ALL: float = 0.97
# A cause is named only if unrelated errors would match as well with at most this probability. It is
# the usual 1% level of significance.
MAX_CHANCE: float = 0.01
# The same for a match that fails a small output by itself. Truncation that shows in 8 of 16 values
# just meets it: (8 / (2 * 16))**8 is 1.5e-5.
MAX_DECISIVE_CHANCE: float = 2e-5
# The probability that is assumed for a large, unrelated error to come near a prediction. A
# judgement: three such matches name a cause (0.008), and two do not (0.04).
NEAR_MATCH_CHANCE: float = 0.2
# The errors that a fitted value must match. A judgement: it matches any one error by construction,
# and often two or three.
MIN_FITTED_MATCHES: int = 4
# The rows in which a fitted value must match to be decisive. A judgement: a correct kernel that
# rounds a row's sum scales that whole row, and two rows may share a factor.
MIN_FITTED_ROWS: int = 3
# A later prediction replaces an earlier one if it wins a sign test by this many standard
# deviations. Chance does so in about 2% of ties.
BETTER_BY_SIGMAS: float = 2
# A prediction accounts for a large error if it leaves at most this share of it. A judgement: what
# remains is the kernel's own rounding, which a replay cannot know.
MAX_RESIDUAL: float = 1 / 8
# A costly prediction is first tried on a few of the errors, and dropped unless it fits this share
# of them. It is well under MIN_EXPLAINED, so that a true fault is seldom dropped.
MIN_SCREENED_SHARE: float = 0.5

# --- A mistake in a part of the output (noisy_part.py) ---

# A run's noise is its mean error beyond that of rounding, plus this many ULP, so that a few
# near-ties do not make it noisy. A judgement: it is 1/32 of the 1/8 that truncation gives.
QUIET_RUN_ULP: float = 1 / 256
# The quietest run of the noisy part has this many times the noise of any other run. A judgement:
# the noise of a correct kernel varies from row to row, but by degrees.
MIN_GAP_BETWEEN_PARTS: float = 4

# --- Fitting a factor or a parameter (fit.py) ---

# A larger distance, or a NaN, counts as this. A judgement: it is beyond the 2**24 ULP by which a
# lost f32 value is off, and yet its logarithm is only that of 30 errors of one ULP.
MAX_DISTANCE: float = 2.0**30
# A round number replaces the best fit if its misfit is at most this many times as large, plus this
# much. Both are judgements. They let 1e-05 win over a 1.00003e-05 that also fits some f32 noise,
# and the second does so where the best misfit is zero.
ROUND_NUMBER_RATIO: float = 1.02
ROUND_NUMBER_MARGIN: float = 0.01

# --- Layouts and regions (generic/) ---

# A layout is tried only if more than this share of the errors are larger than one ULP. A
# judgement: on smooth data, a shift by one element also matches errors of one ULP.
MIN_FAR_SHARE: float = 0.5
# Inputs count as sorted if there are this many of them, and their rises and falls sum to more than
# this share of all. Both are judgements: ten random values are in order once in 1.8 million
# (10! / 2), and a sorted list stays so with one descent in 25.
MIN_SORTED_COUNT: int = 10
MIN_SORTED_SHARE: float = 0.9
# A part whose median error is under this many epsilons is only noisy, unless its errors go one way.
# That is four roundings, each of half an epsilon at worst.
REGION_NOISE_EPSILONS: float = 2
# The share of a part's errors that must go one way. Of 20 errors, 19 do so once in 25,000 outputs.
REGION_ONE_SIDED: float = 0.95
# A region must stand out. The errors outside it that are as large as its median must number under
# this share of its own, and be under this share of its largest. Both are judgements: where noise
# grows along an axis, the last rows fail first, but the rows before them are nearly as wrong.
MAX_COUNT_OUTSIDE_REGION: float = 1 / 4
MAX_ERROR_OUTSIDE_REGION: float = 1 / 2

# --- Ops and formulas (formula/) ---

# A fault that resembles others must match to one epsilon of the output's format, or to this share
# if that is more. It is f16's epsilon. A judgement: f32 kernels differ by more than one of theirs.
MIN_CLOSE_TOLERANCE: float = 2.0**-10
# The failing inputs, on one side of zero, that mark a range in which a formula is unstable. A
# judgement: any two inputs span a range.
MIN_FAILURES_IN_RANGE: int = 5

# --- Matmul and attention (contraction/) ---

# The misfit of the reference must be this many times that of a prediction, for the prediction to
# explain a failure. A judgement: the fault then accounts for most of the error.
EXPLAINING_RATIO: float = 2
# The same, for it to fail an output that is within its error bound. A judgement: to fail an output
# takes twice the margin that it takes to explain one.
DECISIVE_RATIO: float = 4
# The same, for the search to stop. A judgement: a later model could then win only on 1% of the
# misfit, and the later replays are the slow ones.
CONCLUSIVE_RATIO: float = 100
# The evidence that a prediction needs, in bits. About 100 variants are tried, so that one of them
# has this much by chance in 100 / 2**12, or 2.4%, of outputs.
MIN_EVIDENCE_BITS: float = 12
# The results that must hold that evidence. Among many variants, one fits any single result.
MIN_IMPROVED_RESULTS: int = 2
# An output is noisier than the frameworks' if its rms error is this many times theirs. A correct
# attention rounds twice: its weights and its result. A third rounding, as where the keys are split,
# is still correct and gives sqrt(3 / 2) = 1.22. A fourth gives 1.41.
NOISIER_RATIO: float = 1.35
# A matmul is replayed with narrow accumulators only if more than this share of its results differ.
# A judgement: such an accumulator errs all over the output, and the replays are slow.
MIN_DIFFERING_SHARE: float = 0.02
# A fitted scale of attention's scores counts as the right one within this share. A judgement: it is
# 256 roundings of f32, and 1/256 of a rounding of bf16.
SAME_SCALE_TOLERANCE: float = 2.0**-16

# --- Truncation in attention (contraction/truncation.py) ---

# A result counts in the mean loss only if its error bound is under this many ULP. The bound is 6
# standard deviations or more, so the noise of such a result is under 1.4 ULP.
MAX_QUIET_BOUND: float = 8
# Truncation loses half a ULP on average. The mean loss must lie within this many ULP of that,
# with this many standard errors to spare. The first is a judgement, which keeps a loss of 0.25
# from counting. Three standard errors are exceeded in 0.3% of outputs.
MEAN_LOSS_TOLERANCE: float = 0.2
MEAN_LOSS_SIGMAS: float = 3
# The mean loss against each framework's own result must exceed this many ULP. It lies halfway
# between the 0 of a kernel that rounds as they do and the 0.5 of one that truncates.
MIN_LOSS_BEYOND_FRAMEWORKS: float = 0.25
# Truncation is replayed only if this many times as many mismatches are too small as too large. A
# judgement: a correct kernel has about as many of each, and the replays are slow.
MIN_SHRUNK_RATIO: float = 2
