"""NVIDIA's tensor cores, with the parameters that Khattak and Mikaitis give (arXiv 2512.07004).

An instruction takes a group of exact products and the running sum. It aligns them all to the
largest exponent, drops the bits that fall off the adder's end, adds, and truncates the sum.
"""

from typing import NamedTuple

import numpy as np


class Adder(NamedTuple):
    # How many products it adds at once.
    group: int
    # The fraction bits that each addend keeps, under the largest exponent.
    aligned_bits: int
    # The significant bits of the sum.
    result_bits: int = 24


# By GPU, and by the width of the inputs.
ADDERS = {
    "V100": {16: Adder(4, 23)},
    "A100": {16: Adder(8, 24), 19: Adder(4, 24)},
    "Ada": {16: Adder(8, 24), 19: Adder(4, 24), 8: Adder(16, 13, 14)},
    "H100": {16: Adder(16, 25), 19: Adder(8, 25), 8: Adder(32, 13, 14)},
    "B200": {16: Adder(16, 25), 19: Adder(8, 25)},
}
# Each input format's width, and the exponent that its subnormal values are stored with.
FORMATS = {
    "bf16": (16, -126),
    "f16": (16, -14),
    "tf32": (19, -126),
    "e4m3": (8, -6),
    "e5m2": (8, -14),
}


def truncated(values, bits):
    """The values with only so many significant bits, in f64."""
    values = np.asarray(values, np.float64)
    unit = np.exp2(np.frexp(values)[1] - float(bits))
    return values - np.fmod(values, unit)


def _powers_of_two(values, least_exponent):
    """2 to each value's stored exponent, and 0 for a zero, which takes no part in the alignment."""
    powers = np.maximum(np.abs(truncated(values, 1)), 2.0**least_exponent)
    return powers * (values != 0)


def mma(a, b, gpu="H100", fmt="bf16", start=0.0):
    """start + a @ b in f32, for finite matrices or stacks of them. tf32 truncates its inputs."""
    width, least_exponent = FORMATS[fmt]
    adder = ADDERS[gpu][width]
    a, b = (truncated(x, 11) if fmt == "tf32" else np.asarray(x, np.float64) for x in (a, b))
    a, b = a[..., :, None, :], b.mT[..., None, :, :]
    a_powers, b_powers = _powers_of_two(a, least_exponent), _powers_of_two(b, least_exponent)
    total = np.asarray(start, np.float64)
    for first in range(0, a.shape[-1], adder.group):
        group = np.s_[..., first : first + adder.group]
        largest = (a_powers[group] * b_powers[group]).max(axis=-1)
        largest = np.maximum(largest, _powers_of_two(total, -126))
        last_bit = np.where(largest > 0, largest, 1) * 2.0**-adder.aligned_bits
        kept = np.trunc(a[group] * b[group] / last_bit[..., None]).sum(axis=-1)
        total = truncated((kept + np.trunc(total / last_bit)) * last_bit, adder.result_bits)
    return total.astype(np.float32)
