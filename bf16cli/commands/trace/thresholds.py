"""Every number that decides what `trace` measures, blames or advises.

"The test models" are the 67 of `tests/commands/trace/planted.py` and `zoo.py` on three seeds, which
makes 201. `benchmarks/trace_thresholds.py` counts those whose answer changes when a number is
halved or doubled. The numbers were chosen with these models in view, so other models may come
closer to them. "Clean" leaves out the models of `zoo.CHANCY`, whose error can be large by chance.
A number that is called a judgement has only the reason beside it.

`bf16cli/dispatch/thresholds.py` has the two numbers that decide what a shadow is.
"""

# Which output is measured, and how

# An output with fewer values has a relative error that is mostly chance. The L2 error of n values
# varies by about 1/sqrt(2n) of itself, which is 18% at 16 values.
FEW_VALUES: int = 16
# From this many values on, chance hardly matters: by the same formula it is 2%.
MANY_VALUES: int = 1000
# Another output is explained in place of the first if its error is over this many times larger.
# Error grows with depth without any fault: in the clean transformer of the tests, the final scores
# are 2.3 times as far off as the first block's output, and 4.3 times as far as the embedding.
OTHER_OUTPUT_FACTOR: float = 4
# A logit this far below the largest of its row is masked. It lies between 104, past which exp()
# gives 0 in f32, and BERT's mask of -10,000.
MASKED_LOGIT_DISTANCE: float = 1e3
# Logits that share an offset are taken to have at least this standard deviation, when their KL is
# converted to a relative error. A judgement: a change of 1 changes a probability by a factor of e.
MIN_LOGIT_DEVIATION: float = 1.0
# A Python float that differs by more than this fraction between f32 runs is not a result. It is
# about 100 times f32's epsilon, which allows for sums that are taken in another order.
VARYING_FLOAT_TOLERANCE: float = 1e-5
# How many more f32 runs look for such a float. Each costs a run, but only for a model that returns
# a Python float. A judgement: two timings may agree by chance, and three hardly will.
VARYING_FLOAT_RERUNS: int = 2

# Masks, whose large values would hide all other error

# The smallest size of a mask's value. Masks in use run from Swin's -100 to f32's lowest number.
MIN_MASK_SIZE: float = 100
# Masked values lie within this factor of the largest, which allows three masks to be added up.
MASK_SIZE_RANGE: float = 4
# No unmasked value may come within this factor of the largest. About a third of normal values lie
# between 1/16 and 1/4 of their largest, so 64 of them leave that range empty once in 1e11 times.
MASK_SEPARATION: float = 16
# From this many values on, that factor applies.
MIN_VALUES_FOR_MASK_SEPARATION: int = 64
# The factor for fewer values. Of two normal values, one is this much smaller than the other with a
# probability of 4 / (256 pi), which is once in 200 times.
MASK_SEPARATION_ON_FEW: float = 256

# Memory

# A trace's peak memory is estimated as so many bytes for each byte that the ops of an f32 run
# return, and so many for each op. A result is kept as its local error and its midpoint, and for a
# time as its shadow and its gradient. `benchmarks/trace_models.py` prints the estimate beside the
# peak: for all-MiniLM-L6-v2 they are 91 MB and 96 MB, apart from the copy of the weights.
BYTES_PER_RESULT_BYTE: int = 4
# An op's site keeps two samples of SAMPLE_SIZE f32 values, which is 8 kB. The rest is for its
# Python objects and its small tensors.
BYTES_PER_OP: int = 20_000

# Recording

# How many elements of each result are kept for finding causes. A fraction or a bias that is
# estimated from n elements is off by about 1/sqrt(n), which is 3% here.
SAMPLE_SIZE: int = 1024
# Past this accumulated error, a secant is used in place of the derivative, at the cost of more
# memory. The midpoint derivative is off by d*d/24 times the third derivative, where d is the error.
# That is 1e-4 here for an op such as sin, which leaves a margin for far steeper ones.
MAX_ERROR_FOR_DERIVATIVE: float = 0.05
# A discontinuous op's result has jumped where it moved over this many times as far as its argument.
# Between their jumps, ops such as floor and remainder have a derivative of 0 or 1.
JUMP_FACTOR: float = 2
# A module's shadow has left the real f32 run if their relative L2 distance is over this. It is
# about 1,000 times f32's epsilon, which allows for other orders of summation in many layers. On a
# CPU, the clean test models stay within 3e-8.
MIN_DIVERGENCE: float = 1e-4
# The divergence begins at the first module that has over this fraction of the largest distance.
# Shares go as the square, so an earlier and smaller one would account for under 1% of it.
DIVERGENCE_ONSET: float = 0.1

# Who is to blame

# The relative L2 error of one rounding, in units of the format's epsilon. An error that is uniform
# over a step has an rms of 1/sqrt(12) steps, and dividing by mantissas from 1 to 2 makes that 0.21.
ROUNDING_PER_EPSILON: float = 0.21
# A module is blamed only if its error is worth this many roundings of the output. No module of a
# clean test model is worth over 3.4, except in one deep convolutional model, where none has
# MIN_SHARE. The faults that are not defects are worth 6.7 or more.
MIN_ROUNDINGS: float = 4
# The same for a module with a defect, such as an overflow, which would do more damage on other
# inputs. It lies between the output's own rounding, which is 1, and the smallest defect of the test
# models, which is worth 2.5.
MIN_ROUNDINGS_WITH_DEFECT: float = 1.5
# From this many roundings on, an error is a fault even if no remedy lowers it, and an argument is
# too far off for a flipped decision to take the blame. In the test models, a clean module is worth
# at most 9.7, and a fault that has no cause at least 56.
GROSS_ROUNDINGS: float = 16
# The least share for which a module is blamed if only a rounding is found there. Of the test
# models' modules that are worth MIN_ROUNDINGS, the clean ones have at most 0.26, and the faulty
# ones at least 0.55.
MIN_SHARE: float = 0.4
# With a cause less is needed, because a cancellation also enlarges the shares of the ops before it.
# This and the next are each under half of the smallest such share in the test models, which is 0.47
# with a cause and 0.27 with a defect.
MIN_SHARE_WITH_CAUSE: float = 0.2
MIN_SHARE_WITH_DEFECT: float = 0.1
# n ordinary roundings add up to about sqrt(n), so an op in a loop must have this many times that
# error. The margin is for errors that are not independent. At 1, a loop of 12 correct divisions is
# blamed. At 1.5 it is not, but a loop of 20 by the same three constants is.
LOOP_MARGIN: float = 1.5
# Layers that run the same code are judged together if each has this fraction of the worst one's
# share. A quarter of the share is half of the L2 error. Halved or doubled, it changes the answer of
# no test model.
SIMILAR_LAYER_FRACTION: float = 0.25
# The least share for which another module is kept in f32 along with the culprit. Removing it lowers
# the L2 error by 8%. Halved, it changes the answer of no test model, and doubled, of one.
MIN_CONTRIBUTOR_SHARE: float = 0.15
# The same for a module that runs the culprit's code, and so has its fault. Such a module has a
# tenth of the whole L2 error, which would show once the culprit is fixed.
MIN_SAME_CODE_SHARE: float = 0.01
# A plain rounding under GROSS_ROUNDINGS is a fault only if a remedy leaves at most this fraction of
# the error, because a deep model's output is sensitive to every early rounding. To halve an L2
# error takes a share of 0.75, and no clean test module of MIN_ROUNDINGS has over 0.26.
MAX_ERROR_LEFT_BY_PLAIN_ROUNDING: float = 0.5

# Whether the shares can be trusted

# The shares explain the error if their sum is within this of 1. In the clean test models it is
# within 0.03. Halved or doubled, it changes the answer of no test model.
SHARE_SUM_TOLERANCE: float = 0.3
# A module with a share under this offsets so much that the others mean nothing. It is the share of
# a module that takes back 3/8 of another's error. In the clean test models no share is under -0.05.
MOST_NEGATIVE_SHARE: float = -0.6
# A random op that multiplies the accumulated error by more than this has drawn other numbers in
# f32. Its own rounding could multiply that error by only sqrt(2).
REDRAW_GAIN: float = 2
# A final sum that multiplies the accumulated error by this much has landed near 0. Its own rounding
# could multiply that error by only sqrt(2). Halved, it changes the answers of 4 test models.
NEAR_ZERO_GAIN: float = 2
# An output of n dot products may be small by chance, so its error is divided by 1 + this / n. One
# normal value is under a tenth of its standard deviation 8% of the time, and among 100 values the
# correction is only 10%.
SMALL_OUTPUT_FACTOR: float = 10
# Flipped decisions and overflows that are not the culprit are reported from this share on. Removing
# 2% of the squared error lowers the L2 error by 1%, which shows in the screen's third digit.
MIN_REPORTED_SHARE: float = 0.02

# Causes

# Bias is the mean error over the mean size of the errors. It is 1 for truncation. For rounding to
# nearest, n errors give a standard deviation of 1.15/sqrt(n), which is 0.14 for 64.
MIN_BIAS: float = 0.9
# So MIN_BIAS is 6 standard deviations from 0 once there are this many errors.
MIN_BIAS_SAMPLES: int = 64
# Underflow is the cause where this fraction of a tensor's values underflow, since most tensors have
# a few tiny values. Halved, it changes the answer of no test model, and doubled, of 2 with an
# underflow.
MIN_UNDERFLOW_FRACTION: float = 0.25
# A running sum needs this many additions in a row. Their roundings add up to sqrt(16), which is
# MIN_ROUNDINGS.
MIN_RUNNING_SUM_LENGTH: int = 16
# An op amplifies a rounding if it multiplies the accumulated error by this much. That makes one
# rounding worth MIN_ROUNDINGS.
AMPLIFYING_GAIN: float = 4
# How many ops after a rounding are searched for one that amplifies it. In a one-pass variance, the
# subtraction comes 2 ops after the square. Doubled, it changes the answers of 3 test models with
# such a variance.
MAX_OPS_TO_AMPLIFIER: int = 4

# Remedies. Fractions of the error are on the scale of the shares: squared L2, or KL.

# Any change rounds the rest of the run afresh, which alone can remove about a fifth of the error.
# So a remedy may leave at most this fraction. Halved, it changes the answers of 6 test models, and
# doubled, of 9.
MAX_LEFT_BY_REMEDY: float = 0.78
# The same under MANY_VALUES, where chance is larger: the squared error of 16 values varies by 35%
# of itself. Halved, it changes the answer of one test model, and doubled, of 2.
MAX_LEFT_BY_REMEDY_ON_FEW: float = 0.5
# Once no more than this is left, no larger set of modules is tried. The L2 error is then under a
# quarter of what it was, so an error of GROSS_ROUNDINGS has fallen below MIN_ROUNDINGS.
GOOD_REMEDY_LEFT: float = 0.05
# A larger set must leave this many times less than a smaller one that works. Keeping more in f32
# always removes some ordinary rounding, so it must nearly halve the L2 error again. Halved or
# doubled, it changes the answer of no test model.
LARGER_REMEDY_FACTOR: float = 3
# How many levels are tried: the blamed modules, their parents, and so on. Each level costs a run,
# and in a transformer three reach from a layer through its sublayer to its block.
REMEDY_LEVELS: int = 3
# Parents are tried only if the blamed modules hold this share. With under half, keeping a parent
# could remove more ordinary rounding than fault. Halved, it changes the answer of one test model.
MIN_SHARE_TO_TRY_PARENTS: float = 0.5
# To keep a larger fraction of the ops than this is to keep the whole model. Without this limit, the
# answers of 2 test models change, each of which has a fault in every layer.
MAX_KEPT_FRACTION: float = 0.9
# An input is left in f32 if its cast is worth MIN_ROUNDINGS and has this share. As with
# MIN_SAME_CODE_SHARE, that is a tenth of the whole L2 error.
MIN_INPUT_SHARE: float = 0.01

# The calls of a script

# Each call that is the worst so far is explained, up to this many times. Of n calls whose errors
# vary by chance, about ln(n) + 0.6 are the worst so far, which is 7.5 of 1,000.
FREE_EXPLANATIONS: int = 8
# After those, a call must be this many times worse, or a growing error would have every call
# explained. This allows 10 more explanations for each factor of 10.
WORSE_CALL_FACTOR: float = 1.25

# Which calls and steps of a run are examined

# Past this count, the midpoints between the powers of 2 are examined too, so that at most a third
# of a long run comes after its last examination. An examined step costs up to about 20 steps, so
# 1,000 steps have 16 that cost 320 more.
SPREAD_MIDPOINTS_FROM: int = 16
# A small model's early calls are all examined: up to this many, and until that has taken so much
# work, counted in ops. A judgement: at about 0.3 ms for an op in both runs, it is under a second.
EARLY_CALLS: int = 64
EARLY_WORK: int = 2000
# So many weights cost as much as an op, as they are cast and read in each run. SmolLM2-135M's call
# takes about 0.3 s to examine beyond its ops, which makes 135,000; this leaves room for a batch.
WEIGHTS_PER_OP: int = 25_000
# A call is examined too if its inputs are this many times larger, in number or in value, than any
# that were examined. That adds only one call for each doubling. A judgement.
LARGER_INPUT_FACTOR: float = 2

# Gradients and updates

# A gradient that is this far off is explained. It is blamed only for a cause that can be named,
# since a correct one may be as far off: SmolLM2-135M's reach 18% in bf16.
MIN_GRADIENT_ERROR: float = 0.1
# A loss has converged once it is under this fraction of its first value. Its residuals are then a
# tenth of what they were or less, so their roundings are enlarged tenfold by right. A judgement.
CONVERGED_LOSS: float = 0.01
# A gradient whose rms is under this fraction of that of all gradients is not measured. That of a
# bias before a norm or a softmax is 0, and f32 leaves noise of about 1e-7 of the others there.
NEGLIGIBLE_GRADIENT: float = 1e-4
# A gradient's overflow is blamed on an earlier op that made its largest value this many times
# larger, as the derivative of a log near 0 does. Those of the usual activations are at most 1.13,
# and a factor of 100 uses up over a third of the binades that f16 has above 1. A judgement.
MIN_GRADIENT_GROWTH: float = 100
# An update is lost if less than this fraction of it arrives. Rounding to nearest is unbiased for
# changes of a ULP or more, which gives 1, and drops those under half a ULP, which gives 0.
MIN_UPDATE_KEPT: float = 0.5
# A weight whose wanted changes are under this fraction of the mean in its group is not said to
# lose them, since it would hardly move in f32 either. A judgement.
NEGLIGIBLE_UPDATE: float = 0.05
# A weight decay that is rounded away is reported if it would have shrunk the weights by this much
# over the run. AdamW's defaults take 10,000 steps to reach it. A judgement.
MIN_LOST_WEIGHT_DECAY: float = 0.1
# An update's error is compensated if another tensor's error cancels all but this fraction of it.
# A compensation in bf16 leaves under 1%, and an unrelated tensor at least 100%.
MAX_LEFT_BY_COMPENSATION: float = 0.25
# Two runs did not start alike if their first losses differ by more than this fraction. It is 30
# roundings of bf16. A judgement: other seeds may give a closer loss than that, and pass unnoticed.
MAX_FIRST_LOSS_GAP: float = 0.05
# A run whose last loss differs from f32's by more than this fraction of the larger gets no
# all-clear. A judgement: it is twice what two runs may differ by at their start.
MAX_LAST_LOSS_GAP: float = 0.1
# Skipped steps, and updates that are lost only from some step on, speak for a run if they are more
# than this fraction of its steps: a majority.
MOST_STEPS: float = 0.5

# A row is padding if it moves with the masked inputs, so many times more than any real row does.
# Real rows move by rounding alone, as when experts get other batches. It is a judgement: the rows
# of a pooled or transposed output all move by about the same.
PADDING_CHANGE_FACTOR: float = 8
