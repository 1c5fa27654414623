"""Every number that changes a verdict, its place or its wording, with where it comes from.

"Measured slack" gives a lower and a higher value with which 2,500 trials of `tests/corpus`, from
seeds 0 to 2, passed and failed just as they do now. The corpus does not fix such a number closely.
"""

# --- How much evidence a test needs ---

# The distinct samples that can show a bias or prove a bug. By chance, 19 of 20 errors go one way
# once in 25,000 outputs: 2 * 21 / 2**20.
MIN_SAMPLES: int = 20

# To look for a mistake in a small output, fewer errors will do: this share of the elements, and at
# least this many. Both are judgements. They let 16 values show truncation, which moves half.
SMALL_OUTPUT_SHARE: float = 1 / 8
SMALL_OUTPUT_SAMPLES: int = 4
# The standard deviations that rule out chance, where another test must agree too. A normal value
# exceeds 3 of them once in 740 times.
SIGMAS: float = 3

# --- A bias among the errors outside the error bound (bias.py) ---

# The share of the errors that must go one way: the 19 of 20 of MIN_SAMPLES.
ONE_SIDED_SHARE: float = 0.95
# A mean error of this many ULP is a bias, whatever noise hides it. A judgement: it is a fifth of
# truncation's 0.5. Measured slack: 0.05 to 0.2.
MIN_BIAS_ULP: float = 0.1
# With such a mean, only this share must go its way. A judgement: a clear majority, so that the
# errors outside the bound are part of that bias. Measured slack: 0.5 to 0.8.
MAJORITY_SHARE: float = 0.6
# The standard deviation that is assumed for one error, in ULP. It is the largest that a choice
# between the two nearest values can have.
ERROR_DEVIATION_ULP: float = 0.5
# Stochastic rounding excuses a one-sided error if it would itself go that way with these odds. A
# judgement: evenly spread references give odds of 1, and those that lie just under a value, as a
# saturating tanh's do, give far more. Measured slack: 2 to 8.
STOCHASTIC_ODDS: float = 4
# Beside a baseline, the share of all errors that must go one way. A judgement: halfway between the
# half of rounding to nearest and the whole of truncation. Measured slack: 0.6 to 0.9.
SHARE_BESIDE_BASELINE: float = 0.75

# --- A bias in the mean of the errors inside the error bound (bias.py) ---
# A unit is what a correct kernel errs at an element, and at least one ULP.

# The standard errors that rule out chance. A mean is so far off once in 15,000 outputs.
MEAN_SIGMAS: float = 4
# Errors are clipped to this many units, so that a few large ones cannot decide the mean. A
# judgement: larger errors are left to the test of distance. Measured slack: 2 to 8.
MEAN_CLIP_UNITS: float = 4
# A kernel may have this many times the bias of the frameworks' own. A judgement: it may round other
# intermediate results than they do. Measured slack: 1 to 3.
MAX_FRAMEWORK_BIAS_RATIO: float = 1.5
# Where the frameworks err by more than a ULP, a unit is this many times the excess. Roundings that
# a whole output shares can be a third of such noise, as in JAX's gradient of cross_entropy.
UNITS_PER_FRAMEWORK_NOISE: float = 3
# A ULP counts as no finer than this share of a value. Correct f32 sums and functions have biases
# of a few ULP, and a tenth of this is 3e-6, or 26 epsilons of f32.
FINEST_ULP: float = 2.0**-15
# The roundings that a row shares, such as those of a softmax's sum and of its reciprocal, move the
# whole row by up to half a ULP each.
SHARED_ROW_ULP: float = 1
# The rows that can show how the means of rows vary, and the elements that give one row a mean. Both
# are judgements: a standard deviation from 8 values is still uncertain by 27%, or 1 / sqrt(2 * 7).
# Measured slack: 4 to 16, for each.
MIN_ROWS: int = 8
MIN_ROW_LENGTH: int = 8
# A row stands out if its mean error is this many times the median row's. Of 1,000 normal values the
# largest is about 5 times their median size, and the rest is a margin for longer tails.
OUTLYING_ROW_RATIO: float = 12
# One row that stands out is no bias, since one row of a gradient may cancel far more than the rest.
MIN_OUTLYING_ROWS: int = 2

# --- The rms error (rms_ratio.py) ---

# The rms error over that of rounding to nearest. Stochastic rounding gives 1.41, flash attention
# up to 1.75, tanh.approx in f16 up to 2.24, and a lowest bit that is random 2.65.
MAX_RMS_RATIO: float = 2.4
# Errors are clipped to this many units. An element that is two ULP off is judged by its distance,
# and must not decide the rms too.
RMS_CLIP_UNITS: float = 2
# The rms error over the baseline's. FlashAttention's tests allow that factor in the largest error.
MAX_BASELINE_RATIO: float = 2

# --- Whether rounded intermediate results show (visible_rounding.py) ---

# Such rounding moves at least a tenth of the elements that it can move. Of 64 elements, none then
# moves in about 1 of 1,000 outputs: 0.9**64. With fewer, the rounding is assumed.
MIN_MOVABLE: int = 64
# The share of those elements that must have moved. A judgement: a twentieth of that tenth. Measured
# slack: 0.0005 to 0.05.
MIN_MOVED_SHARE: float = 0.005
# If fewer results than this make up the norm, they cannot show noise. It is what 16 normal values
# give, whose fourth moment is 3, and 16 results are the fewest that can.
MIN_DOMINANT_RESULTS: float = 16 / 3
# Such few results may always err by this many ULP: half a ULP of rounding, and one ULP more.
# That matters for subnormal results, whose ULP is more than an epsilon of their size.
MAX_ULP_OF_FEW: float = 1.5
# The share of a larger error that the replay of a framework's formula may leave unexplained. A
# judgement: libraries differ in the last bit of exp and log, so a replay is not exact. Measured
# slack: 1/16 to 1/4.
MAX_UNREPLAYED_SHARE: float = 1 / 8

# --- The cause, where no fault model fits (assess.py, cause.py, findings.py) ---

# If f32 noise accounts for this share of the mismatches, it is their cause. A judgement: it is the
# share that a fault model must explain too.
MOSTLY_NOISE: float = 0.75
# A framework's behaviour is not named for small errors if more than this share of them lie outside
# what it can cause. A judgement: the 1 in 20 that a one-sided bias may leave over too. In the
# corpus, 0.01 would take the cause from 8 passing outputs, and 0.25 would give it to 20 more.
MAX_SHARE_OUTSIDE_BEHAVIOUR: float = 0.05
# Rows are noisy if this share of their elements differ. One rounding before the last makes about a
# quarter of the results differ, since its mean error is a quarter of a ULP.
MIN_NOISY_SHARE: float = 0.2
# If more than this share of an output fails for no known cause, a hint suggests that the wrong
# thing was checked. A judgement: it means most of the output.
HINT_SHARE: float = 0.5

# --- Where the failures lie (locate.py, index_patterns.py, value_classes.py) ---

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
# A pattern is preferred to a class of values if it has under this share of the class's elements.
# A judgement: a tile that lies in the positive half of the inputs is a tile.
MAX_SHARE_OF_CLASS: float = 0.5
# A result is clearly not the nearest value beyond this ULP error. Unless a sum cancels, f32 noise
# takes it only just past a half: the margin is 512 ULP of f32 for bf16, and 64 for f16.
CLEAR_MISS_ULP: float = 0.5 + 2.0**-7

# --- The effective bits of a matmul's sums (effective_bits.py) ---

# With fewer mismatches, the output's own rounding hides the accumulator's, and only a lower bound
# is given. A count of 10 varies by a third, or 1 / sqrt(10), which is 0.4 bits.
MIN_SHOWING_MISMATCHES: int = 10

# --- What the screen says (screen.py) ---

# No tolerance is offered whose atol is over this share of the values' rms. A judgement: of normal
# values, 2.5% are smaller than that, and could then be anything.
MAX_OFFERED_ATOL: float = 1 / 32
# From this ULP error on, the absolute error is shown instead. A judgement: bf16 has 128 ULP
# between powers of two, so such a result has no right digit, and usually just lies near zero.
MAX_SHOWN_ULP: float = 100
# A pass of fewer results comes with a warning that they cannot show a bias. A judgement: truncation
# moves half of the results, so about here it begins to give the 20 errors of MIN_SAMPLES.
MIN_RESULTS_FOR_BIAS: int = 32
# A bias is mentioned before the elements that fail by distance if they are under this share of the
# mismatches. A judgement: most of the mismatches are then the bias.
MAX_FAILURES_IN_BIAS: float = 0.5

# --- What the kernel was asked to compute (guesses.py, input_casts.py, rounded_constants.py) ---

# A guess replaces the usual one only if it leaves less than this share of the misfit. A judgement:
# the right guess leaves next to none, and a small gain of a wrong one must not count.
CLEARLY_BETTER_MISFIT: float = 0.8
# A cast or a rounded constant fails if it makes a relative L2 error of more than this many
# epsilons. A cast alone makes about a quarter of one, so the op has then magnified it 30 times.
GROSS_ERROR_EPSILONS: float = 8
# A failing output says nothing of a cast of its inputs once its own error is this share of a gross
# one. That is 16 times a cast's error, and errors add as squares, so the cast would add 0.2%.
CAST_HIDING_SHARE: float = 0.5
# Rounded constants are named as the cause if at most this share of the error remains beside
# theirs. It is what one epsilon of the kernel's own is of a gross error.
MAX_SHARE_BESIDE_CONSTANTS: float = 1 / 8

# --- Behaviours that are allowed, or that a GPU cannot avoid (known_behaviours.py) ---

# A behaviour accounts for an output's errors if it leaves at most this share of them. A judgement:
# f32 noise tips a few of an accumulator's roundings, but a truncated output leaves half.
MAX_SHARE_LEFT: float = 1 / 8
# An attention rounds its weights too, so a cast of its inputs explains only a part of its error.
# The cast must leave at most this share of the rms error. If the scores are small, V and the
# weights err alike, which leaves 0.71. A cast that the kernel does not make leaves more than 1.
MAX_ERROR_LEFT_BY_CAST: float = 0.85

# --- Remarks beside the verdict (remarks.py) ---

# A pass is called weak if the error bound is more than this share of a typical result, since such a
# bound can hide a lost tile. Normal data has 1% at K = 16,384.
WEAK_BOUND_SHARE: float = 1 / 16
# Unexplained errors are taken for an accumulator's if more than this share of the results differ,
# and the relative L2 error is under the second figure. Both are judgements: an accumulator touches
# all results, and a misplaced tile makes errors as large as the results.
MIN_ACCUMULATOR_MISMATCHES: float = 0.1
MAX_ACCUMULATOR_ERROR: float = 0.1

# --- Masks, which `max_error` leaves out (whole_error.py) ---

# A value may be a mask from this size on. The smallest mask in use is BERT's -10,000, and this
# leaves a margin for the score that is added to it.
MIN_MASK_SIZE: float = 9000
# It must also be this many times the typical value. A judgement: bf16 has 8 bits, so from here on
# the rounding error of a mask is as large as the other values.
MIN_MASK_RATIO: float = 256
