"""The numbers that decide what a shadow is."""

# A clamp whose bounds are all at least this large only guards f16 against overflow, and a value
# above it is treated as too large for f16. f16 ends at 65,504, and transformers' T5 clamps at
# that less 1,000. The margin below T5's bound is a judgement.
NEAR_F16_MAX: float = 60_000

# Floats that are viewed as integers and then as floats again were cast by bit operations if they
# come back within this relative L2 error. Truncating to 2 mantissa bits, as e5m2 has, is off by
# under 0.25 in the worst element and by about 0.1 in all. A trick that computes something else,
# such as the fast inverse square root, is off by about 1.
MAX_BIT_CAST_ERROR: float = 0.2
