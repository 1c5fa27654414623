"""Finds the positions of a call's outputs that its own mask hides."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from inspect import signature
from typing import Any

import torch
from torch import Tensor

# The outputs of transformers' encoder-decoders that have a row for each of the decoder's tokens.
_OF_THE_DECODER = ("logits", "last_hidden_state", "decoder_hidden_states")
# A model that takes one of these has two sequences.
_SECOND_SEQUENCE = {"decoder_input_ids", "decoder_attention_mask", "tgt"}


def _hidden(mask: Any, mark: int, has_convention: bool) -> Tensor | None:
    """Where a mask of 0 and 1, with a row for each example, holds `mark`."""
    if not isinstance(mask, Tensor) or mask.dim() != 2 or not ((mask == 0) | (mask == 1)).all():
        return None
    # Some models mark their padding with True, and others their tokens.
    if mask.dtype == torch.bool and not has_convention:
        return None
    hidden = mask == mark
    return hidden if hidden.any() and not hidden.all() else None


def _has_encoder_and_decoder(module: torch.nn.Module) -> bool:
    return {"encoder", "decoder"} <= dict(module.named_children()).keys()


class Padding:
    """`function` is the bound method that gets the arguments."""

    def __init__(
        self,
        model: torch.nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        given, names = dict(kwargs), set(kwargs)
        with suppress(TypeError, ValueError):
            names |= set(signature(function).parameters)
            given |= signature(function).bind_partial(*args).arguments
        homes = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
        homes |= {type(child).__module__.partition(".")[0] for child in model.children()}

        def hidden(ours: str, pytorchs: str) -> Tensor | None:
            found = _hidden(given.get(ours), 0, "transformers" in homes)
            return _hidden(given.get(pytorchs), 1, True) if found is None else found

        self._first = hidden("attention_mask", "src_key_padding_mask")
        self._second = hidden("decoder_attention_mask", "tgt_key_padding_mask")
        self._has_two = not names.isdisjoint(_SECOND_SEQUENCE) or (
            self._first is not None and any(map(_has_encoder_and_decoder, model.modules()))
        )
        # Then the mask covers earlier tokens too, which have no row of the output.
        self._gives_last_rows = not isinstance(kept := given.get("logits_to_keep"), Tensor) and (
            bool(kept) or given.get("past_key_values") is not None
        )

    def _mask_of(self, name: str) -> Tensor | None:
        leaf = name.rpartition(".")[2]
        if not self._has_two or leaf.startswith("encoder_"):
            return self._first
        return self._second if leaf == "output" or leaf.startswith(_OF_THE_DECODER) else None

    def of(self, name: str, values: Tensor) -> Tensor | None:
        """Marks the hidden rows of an output that has the axes (batch, sequence, features)."""
        if (mask := self._mask_of(name)) is None or values.dim() != 3:
            return None
        rows = mask[:, -values.shape[1] :] if self._gives_last_rows else mask
        fits = rows.shape == values.shape[:2] and rows.any() and not rows.all()
        return rows.to(values.device) if fits else None
