"""Every number that changes a verdict or a cause of `match`, with where it comes from.

The corpus is `tests/corpus/matching/`, and `benchmarks/matching.py` scores it. A number that is
called a judgement was set by hand.
"""

# --- `close`: the errors of f32 arithmetic ---

# The rms error of an f32 op, in roundings. CUDA states 2 ULP as the largest error of exp, tanh and
# its fast division, where one rounding has half an ULP; the rms is nearer to twice than to 4 times.
CLOSE_F32_GAIN: float = 2
# The most runs. They stop as soon as every element is within its bound, which for a 16-bit result
# takes one or two. A bound is 8 times too small after n draws in about 1 element of 8^n.
F32_RUNS: int = 8
# An element's bound is this many times its largest error in those runs. A judgement.
TIMES_THE_F32_ERROR: float = 4
# The runs stop early if many errors are this many times their bound. The other draws raise a bound
# that much in under 1 element of 30, so some of those errors would stay beyond it.
FAR_BEYOND_F32: float = 64
# This share of a result's median size is no error anywhere in it: 8 ULP of f32 at that size. A
# function that is built from exp or tanh has such an absolute error where its value is tiny.
FLOOR: float = 2.0**-20

# --- `usual`: the errors of rounding each step ---

# The same as CLOSE_F32_GAIN, for kernels that use a GPU's fast functions. `__expf` loses about one
# ULP for each unit of its argument, and softmax has arguments down to about -16 that matter.
USUAL_F32_GAIN: float = 16
# Every element has this many times FLOOR as noise, since another algorithm may cancel in f32 where
# the reference does not. Measured: the gate's gradient in flash-linear-attention's GLA has an rms
# error of up to about 6 times FLOOR where it is exactly 0.
USUAL_FLOOR_GAIN: float = 4
# With this many runs, the worst of 10,000 elements may be 9 of its deviations off. With 8 it is 18.
RUNS: int = 16
# A result of LARGE elements or more is passed after FEWER_RUNS, since there the tests of groups do
# most of the work and need few runs. That halves the cost. A failure is always confirmed with RUNS.
LARGE: int = 1 << 18
FEWER_RUNS: int = 8
# An upper bound on the chance that normal noise fails one test. The bound is loose by about 10
# times, and a call makes some tens of tests, so this aims at under 1% of false alarms.
CHANCE: float = 1 / 300
# Fewer elements than this are not tested as a group, and are too few to name a cause from. Their
# mean says little more than their largest error does.
MIN_GROUP: int = 8
# The rms of a group's errors may be this many times that of the noisy runs, beside chance. It is
# about the root of 2: a kernel that rounds twice as often as the reference's ops do.
MAX_RMS: float = 1.5
# The mean error of a whole result, in standard deviations, beside chance. A store that truncates
# has 1.7 where it is the only rounding, and so still 0.1 among 300 roundings.
MAX_BIAS: float = 0.1
# The same for a row or a slice. All its elements may share one rounded number, such as a row's sum.
MAX_BIAS_OF_A_SLICE: float = 1

# --- Choices that can flip, as in topk or a cast to int8 ---

# Loud runs have this many times the errors, so a choice that flips in 1 of 10,000 runs of a kernel
# flips in about 1 of 6 of them.
LOUD_GAIN: float = 4
# They are drawn this many at a time, and doubled up to the maximum while the kernel fails. At 1 in
# 6, a flip stays unseen in 32 runs 3 times in 1,000. Indexes get as many runs of f32 arithmetic.
LOUD_RUNS: int = 8
MAX_LOUD_RUNS: int = 32
# An element may be this many times as far off as any loud run took it. A judgement: it leaves room
# for the kernel's own noise on top of a flip.
TIMES_THE_LOUD_ERROR: float = 1.25
# A loud error of over this many deviations is a flip. Plain noise reaches 5 times LOUD_GAIN.
JUMP_RATIO: float = 20
# An index need not be one that a run chose if they chose more than this many. With up to 5 equal
# candidates, 32 runs miss a given one under once in 1,000.
MAX_TIED_CHOICES: int = 5

# --- Errors within the noise that follow a pattern ---

# The errors' part along the effect of a constant or a factor, in its standard deviations. With RUNS
# runs, chance exceeds this once in 2 million, and some hundreds of effects are tried.
PATTERN_DEVIATIONS: float = 8
# If the noisy runs have this many times as much along an effect as independent errors would, then
# one rounding that the whole result shares has that effect too.
SHARED_ROUNDING: float = 2
# An effect explains all if at least MIN_EXPLAINED elements are beyond f32 arithmetic with it, and
# under MAX_LEFT_BEYOND_F32 of them without it. These are judgements. An element counts as beyond
# only by over FIT_SLACK of an ULP, since the effect's size is fitted and so is a little off.
MIN_EXPLAINED: int = 20
MAX_LEFT_BEYOND_F32: float = 0.02
FIT_SLACK: float = 0.1
# A constant counts as rounded to 16 bits if the errors hold its effect once, to within this. Half
# way between once and never would be 0.5.
ROUNDED_CONSTANT_FIT: float = 0.25
# That is excused only up to this rms effect, in ULP. Rounding a factor moves a result by at most 1,
# and rounding Adam's beta2 by hundreds.
MAX_ROUNDED_CONSTANT_ULP: float = 2
# The work that a pass may spend on patterns, in elements of ops. It is about 0.1 s.
WORK_FOR_A_PASS: float = 3e7

# --- What a pass says of itself, and the sweep ---

# A pass is weak if a relative L2 error of over this would pass too: 8 epsilons of bf16, the limit
# at which `check` fails a cast of the inputs.
WEAK: float = 1 / 16
# A variation fails only with this many times the noise. A sweep makes about 15 trials on inputs
# that are harder than the user's, so at 1 it would fail a correct kernel 15 times as often or more.
SWEEP_MARGIN: float = 2

# --- The search for a cause ---

# The work of each of the search's stages, in elements of ops: about half a second. However large
# the reference, MIN_TRIED alterations of each kind are tried.
WORK_FOR_A_STAGE: float = 1.5e8
MIN_TRIED: int = 24
# Constants from this size on are masks, and no other value of theirs would show. -1e9 is the
# smallest in common use that no base or limit reaches.
SMALLEST_MASK: float = 1e9
# An op that a line runs more often than this is taken to be in a loop, and is altered as a whole.
MAX_REPEATS_TRIED_SINGLY: int = 3
# The most additions that are replayed one by one. Each takes about 50 microseconds.
MAX_REPLAYED_ADDITIONS: int = 1024
# An error costs log(1 + (score / COST_UNIT)^2). A judgement: a fused kernel has about this share of
# the noise of rounding each step, so what is smaller costs next to nothing.
COST_UNIT: float = 0.3
# The sizes of the best MAX_REFINED fits are refined, in up to NEWTON_STEPS steps. An eps that is 10
# times too large takes 3.
MAX_REFINED: int = 3
NEWTON_STEPS: int = 5
# The best this many fits of a stage are run again and checked. A factor on a result fits at each op
# along a chain of products, and all of those must be seen to know that no one line is sure.
MAX_VERIFIED: int = 12
# A cause must leave under this share of the cost, and errors that pass. If the errors were within
# the noise before, it must leave under MAX_COST_LEFT_WITHIN_NOISE. If what it leaves still fails,
# that must be under MAX_SQUARES_LEFT of the squared errors. These are judgements, set so that the
# corpus has no wrong cause.
MAX_COST_LEFT: float = 0.7
MAX_COST_LEFT_WITHIN_NOISE: float = 0.1
MAX_SQUARES_LEFT: float = 0.003
# Two fits are equally good if their costs differ by under EQUAL_COST of the lower one, plus
# EQUAL_SHARE of the cost with no alteration. Judgements, set in the same way.
EQUAL_COST: float = 0.02
EQUAL_SHARE: float = 0.001
# Of those, one is worse if its squared errors exceed the best's by this many times their mean. That
# is a test of likelihood at 10 deviations, which leaves room for errors that a row shares.
EQUAL_SQUARES: float = 100
