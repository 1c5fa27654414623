"""Tries a layout of floats on one stored tensor."""

from collections.abc import Mapping
from dataclasses import replace

from bf16cli.files.quantised.arrangement import high_nibble_first, tiled_shape, untiled
from bf16cli.files.quantised.config import Config
from bf16cli.files.quantised.layouts import Layout
from bf16cli.files.quantised.weights import (
    Misfit,
    Weight,
    expect,
    expect_whole_groups,
    scale_shapes,
)
from bf16cli.formats.elements import E8M0, FloatFormat
from bf16cli.formats.scaled import FP8_BLOCK, NVFP4, Block, Rule, ScaledFormat, find_any_format
from bf16cli.tensors.dequantiser import Dequantiser
from bf16cli.tensors.packing import as_bytes, unpacked
from bf16cli.tensors.tensor import Tensor, element_of
from bf16cli.tensors.views import cropped, padded_shape
from bf16cli.text import shape_text


def _elements(stored: Tensor, layout: Layout) -> Tensor | None:
    """The stored values, unpacked and in the shape of the weight, if they can be."""
    if layout.is_tiled and (len(stored.shape) != 2 or not stored.count):
        return None
    if layout.transposes and (len(stored.shape) < 2 or stored.shape[-1] % 16):
        return None
    if layout.packs is None or layout.packs == stored.element.fmt:
        # Swapping nibbles and transposing need the packed bytes, but this tensor is unpacked.
        return None if layout.is_high_nibble_first or layout.transposes else stored
    stored = as_bytes(stored)
    is_whole = stored.shape and not stored.shape[-1] * 8 % layout.packs.width
    if not is_whole or not stored.element.is_integer:
        return None
    packed = high_nibble_first(stored) if layout.is_high_nibble_first else stored
    return unpacked(packed, layout.packs)


def without_block_axis(stored: Tensor, layout: Layout) -> Tensor:
    if not layout.has_block_axis or len(stored.shape) < 2:
        return stored
    return replace(stored, shape=(*stored.shape[:-2], stored.shape[-2] * stored.shape[-1]))


def _stored_shapes(shape: tuple[int, ...], block: Block, layout: Layout) -> list[tuple[int, ...]]:
    shapes = scale_shapes(shape, block)
    return [tiled_shape(shapes[0])] if layout.is_tiled else shapes


def _plain_format(element: FloatFormat, block: Block, layout: Layout) -> ScaledFormat:
    named = find_any_format(layout.scheme)
    fmt = named if isinstance(named, ScaledFormat) else FP8_BLOCK
    # MLX's NVFP4 has no scale for the tensor.
    rule = Rule.RATIO if fmt is NVFP4 and not layout.tensor_scale else fmt.rule
    return replace(fmt, element=element, block=block, rule=rule)


def _with_scaled_columns(experts: Tensor, scale: Tensor, layout: Layout) -> Weight | None:
    if len(experts.shape) != 3 or not isinstance(fmt := experts.element.fmt, FloatFormat):
        return None
    count, rows, columns = experts.shape
    expect(scale, layout.scale_types, [(count, 1, columns), (count, columns, 1)])
    block = max(rows, 1), 1
    plain = _plain_format(fmt, block, layout)
    return Weight(Dequantiser(experts, block, scale), plain, layout, [experts, scale])


def fitted(
    stored: Tensor,
    stem: str,
    layout: Layout,
    tensors: Mapping[str, Tensor],
    config: Config,
    true_shape: tuple[int, ...] | None,
) -> Weight | None:
    """None if the tensor has another layout. Raises Misfit if it cannot be read in this one.

    `true_shape` is the weight's shape without padding, where a marker gives it.
    """
    scale = tensors.get(stem + layout.scale)
    elements = _elements(without_block_axis(stored, layout), layout)
    factor = tensors.get(stem + layout.tensor_scale) if layout.tensor_scale else None
    if factor and not scale:
        raise Misfit(f"is {layout.scheme}, but its scale {stem}{layout.scale} is missing.")
    if not scale or not elements or scale.element.name not in layout.scale_types:
        return None
    if layout.scales_columns:
        return _with_scaled_columns(elements, scale, layout)
    fmt = elements.element.fmt
    assert isinstance(fmt, FloatFormat)
    if config.widths and fmt.width not in config.widths:
        return None
    if scale.element.is_integer:
        scale = replace(scale, element=element_of(layout.scale_bytes or E8M0))
    if layout.tensor_scale and not factor:
        raise Misfit(f"is {layout.scheme}, but its scale {stem}{layout.tensor_scale} is missing.")
    if factor and (factor.count != 1 or not factor.element.is_float):
        held = f"{factor.element.name} of shape {shape_text(factor.shape)}"
        raise Misfit(f"needs one float in {factor.name}, which is {held}.")
    blocks = (layout.scheme == "fp8" and config.blocks) or layout.blocks
    shapes = {block: _stored_shapes(elements.shape, block, layout) for block in blocks}
    block = next((block for block in blocks if scale.shape in shapes[block]), None)
    if block is None:
        wanted = " or ".join(dict.fromkeys(shape_text(usual) for usual, *_ in shapes.values()))
        why = (
            f"has a scale of a shape that bf16 cannot apply: {scale.name} is"
            f" {shape_text(scale.shape)}, where it expects {wanted} for {layout.scheme} weights of"
            f" shape {shape_text(elements.shape)}."
        )
        if layout.scheme == "fp8" and not config.blocks:
            why += " Blocks of another size need the model's config.json in the same folder."
        raise Misfit(why)
    if stored.element.width > 8:
        expect_whole_groups(elements.shape, block)
    if layout.is_tiled:
        bias = tensors.get(stem.removesuffix("weight") + "bias")
        # A bias is not padded, and so it tells the number of rows.
        shape = true_shape or (bias.count if bias else elements.shape[0], elements.shape[1])
        if elements.shape == padded_shape(shape, block[1]):
            elements = cropped(elements, shape)
        scale = untiled(scale, scale_shapes(elements.shape, block)[0])
    dequantiser = Dequantiser(
        elements,
        block,
        scale,
        tensor_scale=factor,
        divides_by_tensor_scale=layout.divides_by_tensor_scale,
    )
    parts = [elements, scale, *filter(None, [factor])]
    weight = Weight(dequantiser, _plain_format(fmt, block, layout), layout, parts)
    # Only DeepSeek's name for the scales stands for blocks of 128x128 by convention.
    is_guessed = layout.scheme == "fp8" and not config.blocks and layout.scale != "_scale_inv"
    if is_guessed and weight.fits_equal_parts():
        raise Misfit(
            f"has a scale that fits blocks of several sizes: {scale.name} is"
            f" {shape_text(scale.shape)} for weights of shape {shape_text(elements.shape)}. Put the"
            " model's config.json, which gives the size, in the same folder."
        )
    return weight
