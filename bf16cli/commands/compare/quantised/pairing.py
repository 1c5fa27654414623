"""Pairs a quantised checkpoint with its original, whose names and shapes may differ a little."""

import re
from dataclasses import replace
from operator import gt

import numpy as np

from bf16cli.commands.compare.pairing import Pairing
from bf16cli.errors import InputError
from bf16cli.stats.report_options import ReportOptions
from bf16cli.stats.sums import how_many
from bf16cli.tensors.pairing import describe, fits
from bf16cli.tensors.tensor import Source, Tensor, only_tensor
from bf16cli.tensors.views import cropped, padded_shape
from bf16cli.text import shape_text

_EXPERT = re.compile(r"\.(experts|switch_mlp)\.")


def _refuse_rearranged_experts(got: Source, original: Source, pairing: Pairing) -> None:
    """Libraries rename a mixture's experts, or stack them. As many values are then left over."""
    mine, theirs = (
        [t for t in source.tensors if t.name in names and _EXPERT.search(t.name)]
        for source, names in (
            (got, set(pairing.only_in_got)),
            (original, set(pairing.only_in_reference)),
        )
    )
    if mine and theirs and sum(t.count for t in mine) == sum(t.count for t in theirs):
        raise InputError(
            f"The experts are renamed or stacked, and bf16 cannot pair them: {mine[0].name} is"
            f" {shape_text(mine[0].shape)}, where the original has {theirs[0].name},"
            f" {shape_text(theirs[0].shape)}. Give the original as the same library saves it"
            " without quantising."
        )


def pair_with_original(got: Source, original: Source, report_options: ReportOptions) -> Pairing:
    """It refuses two inputs in which nothing pairs."""
    got = _without_padding(got, original)
    if got.is_checkpoint and original.is_checkpoint:
        pairing = Pairing.by_name(got, original, report_options)
        _refuse_rearranged_experts(got, original, pairing)
        if any(mine.count for mine, _ in pairing.pairs):
            return pairing
        if pairing.shape_mismatches:
            odd = pairing.shape_mismatches[0]
            swap = " It is transposed: swap the original's last two axes."
            advice = swap if odd.is_transposed else ""
            raise InputError(
                f"Nothing can be compared: {odd.name} is {shape_text(odd.got)}, but"
                f" {shape_text(odd.reference)} in the original.{advice}"
            )
        raise InputError(
            f"The two have no tensor name in common: one has {got.tensors[0].name}, and the"
            f" other {original.tensors[0].name}. Name one tensor of each, as FILE:NAME."
        )
    mine, theirs = only_tensor(got), only_tensor(original)
    if not fits(mine, theirs.shape, theirs.has_shape):
        raise InputError(f"Shapes do not match: {describe(mine)}, but {describe(theirs)}.")
    return Pairing([(mine, theirs)], [], [], [])


def _without_padding(got: Source, original: Source) -> Source:
    """Crops each padded weight to its original's shape, if only zeros are cut off."""
    shapes = {tensor.name: tensor.shape for tensor in original.tensors}

    def unpadded(weight: Tensor) -> Tensor:
        shape = shapes.get(weight.name, original.tensors[0].shape if len(shapes) == 1 else ())
        multiple = weight.quantised.padded_to if weight.quantised else 1
        # A bias may have told the number of rows already.
        is_padded = padded_shape(shape, multiple) == padded_shape(weight.shape, multiple)
        if shape == weight.shape or not is_padded or any(map(gt, shape, weight.shape)):
            return weight
        part = cropped(weight, shape)
        held, kept = (sum(how_many(chunk != 0) for chunk in t.chunks()) for t in (weight, part))
        return part if held == kept else weight

    return replace(got, tensors=list(map(unpadded, got.tensors)))


def unpaired_not_finite(got: Source, pairing: Pairing) -> int:
    """How many NaN and inf lie in the tensors that the original lacks."""
    names = set(pairing.only_in_got)
    extra = (t for t in got.tensors if t.name in names and t.element.is_float and not t.refusal)
    return sum(how_many(~np.isfinite(part)) for tensor in extra for part in tensor.chunks())


def adds_an_unread_tensor(got: Source, pairing: Pairing) -> bool:
    names = set(pairing.only_in_got)
    return any(tensor.refusal for tensor in got.tensors if tensor.name in names)


def adds_a_bias(got: Source, pairing: Pairing) -> bool:
    """A bias changes what its layer computes. GPT-2's mask has the same name, but more axes."""
    added = {name for name in pairing.only_in_got if name.rpartition(".")[2] == "bias"}
    biases = (t for t in got.tensors if t.name in added and len(t.shape) <= 2)
    return any(bias.refusal or any(part.any() for part in bias.chunks()) for bias in biases)
