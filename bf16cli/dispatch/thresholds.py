"""The numbers that decide what a shadow is."""

# A clamp whose bounds are all at least this large only guards f16 against overflow, so the shadow
# skips it, and a value above this is treated as too large for f16. It lies between two bounds in
# use: transformers' T5 guards at 64,504, and 57,344 is the largest e5m2, which a quantiser needs.
NEAR_F16_MAX: float = 60_000

# Floats that are viewed as integers and then as floats again were cast by bit operations if they
# come back within this relative L2 error. Measured on normal values: keeping 2 mantissa bits gives
# 0.10, and keeping 1 gives 0.18. Keeping none, which computes a scale and is no cast, gives 0.31.
MAX_BIT_CAST_ERROR: float = 0.2

# --- The errors of a noisy run ---

# A sum is taken to add at most this many terms one after another. Kernels split longer sums, and
# PyTorch's own does so from 16 terms on.
MAX_SERIAL_TERMS: int = 4096
# An op such as a norm or a softmax, which arrives whole, rounds several times inside. Its operands
# get this many times the error of one rounding: the root of 4 roundings.
ROUNDINGS_INSIDE_AN_OP: float = 2
# The rms absolute error that is granted to a GPU's approximate tanh. NVIDIA's tanh.approx.f32 errs
# by up to 134 ULP of f32, which near 1 is 2^-17, and mostly to one side.
APPROXIMATE_TANH_ERROR: float = 2.0**-17
# From here on bf16 has steps of 0.25, and a sum of such terms is off by 1 or so. That is as wide as
# the slope of a sigmoid, which then acts as a jump.
STEEP_ARGUMENT: float = 32
