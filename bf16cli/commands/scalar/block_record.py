"""A value in a scaled format, explained."""

from bf16cli.fast_dataclass import fast_dataclass


@fast_dataclass
class Scaled:
    """The value is `element`, less any zero point, times `scale`."""

    input: str
    bits: str
    value: float
    element: float
    # The input over the scale, plus any zero point: what was rounded to the element.
    quotient: float
    block: int
    scale: float
    # The block's scale as it is stored. With a tensor scale, `scale` is the product of the two.
    scale_bits: str
    tensor_scale: float | None
    zero_point: int | None
    clipped: bool
    abs_error: float
    rel_error: float
