"""Every number that decides a finding or the blame of `op` and `eval`, and where it comes from.

An epsilon is the format's: the ULP at 1. One rounding has a relative error of at most half of one.
"""

# --- When the cast of the inputs is blamed (findings/digits.py, losses.py, totals.py) ---

# The cast must cause more than this share of the error, so more than all other sources together.
MIN_INPUT_SHARE: float = 0.5
# An op magnifies the cast if the relative L2 error is over this many epsilons. The cast and the
# last rounding each make about a quarter of one, so that takes a condition number near 30.
MAGNIFIED_CAST_EPSILONS: float = 8
# The same for a matmul or an attention. Two cast factors and a rounded result make at most 1.5
# epsilons unless the terms cancel.
MAGNIFIED_PRODUCTS_EPSILONS: float = 2
# The same for kl_div, whose cause is known, so that less evidence is needed. It rounds four steps,
# which make at most 2 epsilons if nothing cancels, and this is twice that.
CLOSE_DISTRIBUTIONS_EPSILONS: float = 4

# --- When a result has lost its digits (findings/digits.py, sums.py) ---

# A result has cancelled if it is off by this share of its value: then not even its first bit is
# sure.
CANCELLED_ERROR: float = 0.5
# A result of a softmax's rounded sum is counted if it is off by more than this many epsilons. The
# sum, its log and the result are each rounded, which makes at most 1.5 if nothing cancels.
ROUNDED_NORMALISER_EPSILONS: float = 4
# How far a row of probabilities may add up from 1, on average. Rounding each of them to bf16 moves
# the sum by at most 0.4%, and this is five times that.
MAX_ROW_SUM_ERROR: float = 0.02

# --- The share of the results from which a finding is reported ---

# A few results saturate or cancel in healthy data too. Of normal inputs, tanh saturates in bf16 for
# the 0.05% beyond 3.5. A result that crosses zero cancels within about an epsilon of its root.
MIN_SATURATED_SHARE: float = 0.01
MIN_CANCELLED_SHARE: float = 0.01
# The same for one step of a formula, which is flagged long before all its digits are lost. A
# judgement: the difference of two independent normal values is flagged for 1% of them in bf16.
MIN_CANCELLED_STEP_SHARE: float = 0.05
# The same for an operand that changes nothing. A judgement: in a sum of two independent normal
# values that happens to 0.4% in bf16, and to more in narrower formats.
MIN_ABSORBED_SHARE: float = 0.1

# --- The steps of a formula (flags.py, steps.py, findings/formulas.py) ---

# A difference is flagged as a cancellation if its error is more than this many epsilons, which is
# four bits more than a rounding loses.
CANCELLED_STEP_EPSILONS: float = 8
# It must also have lost a bit itself: it is this many times smaller than its first operand, and its
# error is this many times the error that its operands pass on.
CANCELLATION_FACTOR: float = 2
# A difference this small beside an inexact operand leaves 13 of f64's 53 bits. That is about as few
# as f16 holds, so the reference is no longer better than what it measures.
CANCELS_IN_F64: float = 2.0**-40
# A step is worth rewriting if its relative error reaches this many epsilons. The cast of its input
# and its own rounding make at most one.
HARMFUL_STEP_EPSILONS: float = 2
# An element counts in the blame with at most this error in ULP, so that a single hopeless one does
# not decide alone. A judgement: it is past the 2,048 ULP at which even f16 has no right digit left.
MAX_BLAMED_ULP: float = 4096
