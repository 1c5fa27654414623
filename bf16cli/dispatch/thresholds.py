"""The numbers that decide what a shadow is."""

# A clamp whose bounds are all at least this large only guards f16 against overflow, so the shadow
# skips it, and a value above this is treated as too large for f16. It lies between two bounds in
# use: transformers' T5 guards at 64,504, and 57,344 is the largest e5m2, which a quantiser needs.
NEAR_F16_MAX: float = 60_000

# Floats that are viewed as integers and then as floats again were cast by bit operations if they
# come back within this relative L2 error. Measured on normal values: keeping 2 mantissa bits gives
# 0.10, and keeping 1 gives 0.18. Keeping none, which computes a scale and is no cast, gives 0.31.
MAX_BIT_CAST_ERROR: float = 0.2
