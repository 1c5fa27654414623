"""The coefficients of a formula's error bound, and the limits of its sums, each with its source.

A rounding is the largest relative error of one rounding to f32, which is 2**-24.
"""

# --- One operation in f32 ---

# The error of a function such as exp or tanh, in roundings. CUDA, SLEEF and XLA state at most 4
# ULP, and a ULP is at most two roundings.
FUNCTION_ROUNDINGS: float = 8
# The error of exp's argument. GPUs take exp as a power of two, so they round both log2(e) and its
# product with x.
EXP_ARGUMENT_ROUNDINGS: float = 2
# The error of a quotient, which may be a rounded product with a rounded reciprocal.
DIVISION_ROUNDINGS: float = 2

# --- A GPU's approximate functions ---

# The relative error of tanh.approx.f32. The ptxv project measured 134 ULP on a GB300, which is
# 1.1e-5 where it occurs. PTX promises only 2^-11, but that is a ULP of f16 and would hide faults.
APPROXIMATE_TANH_ERROR: float = 2.0**-16
# Toward 1 the error falls, to under this many times the above times sqrt(1 - tanh^2). The GB300
# needs up to half of that. So a kernel that cuts off the tail of a sigmoid still fails.
APPROXIMATE_TANH_TAIL: float = 10
# The absolute error of __logf between 0.5 and 2, as CUDA's programming guide states it.
APPROXIMATE_LOG_ERROR: float = 2.0**-21.41

# --- A sum of n terms in f32, whose errors add at random and so grow with sqrt(n) ---

# Each addition errs in proportion to its partial sum. If the terms have one sign, the partial sums
# rise in a line to the total, so on average they are this share of it.
PARTIAL_SUM_OF_TOTAL: float = 0.5
# If the terms have both signs, the partial sums wander from that line. A random walk has the terms'
# L2 norm as its standard deviation, and this many of those are allowed.
PARTIAL_SUM_NORMS: float = 5

# --- Sums that round to the format ---

# JAX's gradients round each addition, in a tree of blocks of 32 terms. That errs by about one
# epsilon of the total if the terms have one sign, and else of their norm. The first is a bias, and
# twice it is allowed. The second is noise, and six standard deviations are allowed.
BLOCK_SUM_EPSILONS_OF_TOTAL: float = 2
BLOCK_SUM_EPSILONS_OF_NORM: float = 6
# Terms that are each rounded on their own err by about 0.6 of the width of their bounds. So this
# many times the L2 norm of the widths is five standard deviations of their sum.
ROUNDED_TERM_NORMS: float = 3

# --- The accumulators ---

# An f64 sum is added again without error if it is under this share of its terms' magnitudes. It has
# then kept 23 of its 53 bits, which is fewer than the 24 that an f32 reference needs.
CANCELLED_F64_SUM: float = 2.0**-30
# A sum has stalled if the terms after its last change add up to more than this many epsilons of it.
# That is two ULP or more, where rounding the true total once would lose at most half of one.
STALL_EPSILONS: float = 2
