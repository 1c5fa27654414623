"""Sorts PyTorch's ops by how they round. An op's name has no leading or trailing underscore."""

import math

from bf16cli.dispatch import thresholds
from bf16cli.dispatch.shadow_only_run import WideOp


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Each element of their results is an element of an argument, a constant or a whole number.
_EXACT = _names(
    """to_copy unsafe_view clone copy fill zero zeros ones full eye scalar_tensor
    cat stack repeat repeat_interleave roll flip tril triu constant_pad_nd im2col
    reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d
    pixel_shuffle pixel_unshuffle upsample_nearest1d upsample_nearest2d
    gather scatter embedding index unsafe_index index_select index_copy index_fill take
    masked_fill masked_select masked_scatter where nan_to_num
    select_backward slice_backward diagonal_backward slice_scatter select_scatter
    abs neg sign sgn copysign round floor ceil trunc relu threshold threshold_backward
    clamp clamp_min clamp_max hardtanh hardtanh_backward maximum minimum max min amax amin aminmax
    topk sort cummax cummin max_pool2d_with_indices max_pool3d_with_indices"""
)
# They pick elements by their order, and a kernel may break a tie either way.
PICKING = _names(
    "topk sort max min argmax argmin cummax cummin max_pool2d_with_indices max_pool3d_with_indices"
)
# A small change of an argument may change a result by much. Ops that give integers do so too.
_JUMPING = _names(
    """round floor ceil trunc floor_divide frac remainder fmod sign sgn heaviside threshold
    hardshrink threshold_backward hardtanh_backward leaky_relu_backward hardswish_backward
    hardsigmoid_backward softshrink_backward prelu_kernel_backward smooth_l1_loss_backward
    grid_sampler_2d grid_sampler_3d"""
)
# The basic operations, which hardware has or every kernel builds alike.
ARITHMETIC = _names("add sub rsub mul div reciprocal sqrt rsqrt lerp addcmul addcdiv sum mean")
# They or their derivatives go from one level to another within a few units of 0.
_SATURATING = _names("sigmoid tanh erf silu gelu softplus softmax safe_softmax log_softmax")
COMPARISONS = _names("eq ne lt le gt ge")
# Their results lie between -1 and 1, and no rounding takes them beyond.
BOUNDED = _names("sigmoid tanh erf sin cos softmax safe_softmax")
# Their results are as wide as their widest operand, so a state that is kept in f32 stays there.
ADDING = _names("add sub rsub lerp addcmul addcdiv")
# The position of the left factor of each matrix product.
MATMULS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "scaled_mm"), 0),
    **dict.fromkeys(("addmm", "baddbmm", "addmv"), 1),
}
# The other ops that only multiply and add up many terms.
SUMS = _names(
    """sum nansum mean cumsum convolution convolution_backward index_add index_put scatter_add
    embedding_dense_backward avg_pool2d adaptive_avg_pool2d col2im"""
)
# Elementwise ops that take several steps. The derivatives, whose names end in _backward, do too.
_COMPOUND = _names("lerp addcmul addcdiv gelu silu mish logit softplus xlogy logaddexp")


def is_exact(step: WideOp) -> bool:
    name = step.name
    is_assignment = name in ("index_put", "index_put_impl") and not any(
        each is True for each in step.args
    )
    return name in _EXACT or is_assignment or name.endswith("_like") or name.startswith("new_")


def is_steep(step: WideOp) -> bool:
    """Whether its argument is so large that a rounding can take it across the whole slope."""
    if step.name not in _SATURATING or step.args[0].is_complex() or not step.args[0].numel():
        return False
    return bool(step.args[0].max() > thresholds.STEEP_ARGUMENT)


def jumps(step: WideOp) -> bool:
    return step.name in _JUMPING or bool(step.kwargs.get("rounding_mode"))


def is_compound(name: str) -> bool:
    return name in _COMPOUND or name.endswith("_backward")


def term_count(step: WideOp) -> int:
    """About how many terms each result of a matmul or of a sum adds up."""
    if step.name in MATMULS:
        return int(step.args[MATMULS[step.name]].shape[-1])
    if step.name == "convolution":
        return int(math.prod(step.args[1].shape[1:]))
    if step.name in ("sum", "nansum", "mean", "cumsum") and step.args[0].ndim:
        axes = step.args[1] if len(step.args) > 1 else None
        shape = step.args[0].shape
        chosen = [axes] if isinstance(axes, int) else axes or range(len(shape))
        return int(math.prod(shape[axis] for axis in chosen))
    return max((max(operand.shape, default=1) for operand in step.operands), default=1)
