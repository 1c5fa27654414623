"""Finds the rows of a call's outputs that are surely padding. A row that is in doubt counts."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from bf16cli.commands.trace.findings import LeftOut
from bf16cli.commands.trace.measurement.padding_marks import (
    after_last_label,
    finished_sequences,
    hidden_by_mask,
    is_matrix,
)
from bf16cli.commands.trace.measurement.padding_probe import Probe, moves_only
from bf16cli.dispatch.unpacking import tensors_by_path

_MASKS = ("attention_mask", "src_key_padding_mask", "key_padding_mask", "padding_mask")
_DECODERS_MASKS = ("decoder_attention_mask", "tgt_key_padding_mask")
# A model that takes one of these has a decoder with a sequence of its own.
_OF_A_DECODER = {"decoder_input_ids", "decoder_inputs_embeds", "tgt", *_DECODERS_MASKS}
# The outputs of such a model that have a row for each of the decoder's tokens.
_DECODERS_OUTPUTS = re.compile(r"output$|logits|last_hidden_state|decoder_hidden_states")
# The arguments that describe a sequence's tokens, and are no second sequence.
_ABOUT_TOKENS = re.compile(r"mask|label|target|^pos|type_ids|segment")
# A model with such a weight has a sequence of its own, which attends to the masked one.
_LEARNED_QUERIES = re.compile(r"(^|\.)(latents?|queries|query_(tokens|embed\w*))(\.weight)?$")
_OTHER_MODALITY = re.compile(r"vision|image|audio")


class _Mark(NamedTuple):
    # The argument that makes it, or the function.
    source: str
    # None where its sense, or its sequence, is in doubt.
    hidden: Tensor | None
    # A mask speaks of an input's positions, which need not be the output's rows.
    is_of_an_input: bool = False


def _named_tensors(arguments: Mapping[str, Any]) -> list[tuple[str, Tensor]]:
    """Those inside a dict or a record have the name of their own key. A cache has none."""
    found = (pair for key, value in arguments.items() for pair in tensors_by_path(value, key))
    return [(path.rpartition(".")[2], tensor) for path, tensor in found]


def _has_a_decoder(module: nn.Module) -> bool:
    """A plain language model may have a linear layer of that name."""
    parts = dict(module.named_children())
    return {"encoder", "decoder"} <= parts.keys() and not isinstance(parts["decoder"], nn.Linear)


def _is_from(library: str, module: nn.Module) -> bool:
    return any(kind.__module__.partition(".")[0] == library for kind in type(module).__mro__)


class Padding:
    """`function` is the bound method that gets the arguments."""

    def __init__(
        self,
        model: nn.Module,
        function: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> None:
        given, parameters = dict(kwargs), set[str]()
        with suppress(TypeError, ValueError):
            parameters = set(signature(function).parameters)
            given |= signature(function).bind_partial(*args).arguments
        self._model, self._tensors = model, _named_tensors(given)
        self._is_pytorchs = str(getattr(function, "__module__", "")).startswith("torch.nn.")
        self._has_decoder = not _OF_A_DECODER.isdisjoint({*parameters, *dict(self._tensors)})
        self._has_decoder |= any(map(_has_a_decoder, model.modules()))
        self._inputs = [*self._masks(_MASKS)]
        self._decoders = [*self._masks(_DECODERS_MASKS)]
        # The labels and generate() speak of the sequence that the model writes.
        written = self._decoders if self._has_decoder else self._inputs
        if not written:
            written += self._labels()
        if (finished := finished_sequences(model)) is not None:
            written.append(_Mark("generate()", finished))
        # The masks that were not shown to fit an output, each with that output's name.
        self._unconfirmed: set[tuple[str, str]] = set()
        # Then a mask covers earlier tokens too, which have no row of the output.
        self._gives_last_rows = not isinstance(kept := given.get("logits_to_keep"), Tensor) and (
            bool(kept) or given.get("past_key_values") is not None
        )

    def _matrices(self, name: str) -> list[Tensor]:
        return [tensor for key, tensor in self._tensors if key == name and is_matrix(tensor)]

    def _mark_of_padding(self, name: str, mask: Tensor) -> bool | None:
        """The value that stands for padding, where the model's library has a convention."""
        modules = list(self._model.modules())
        if name.endswith("attention_mask"):
            is_usual = mask.dtype != torch.bool or any(_is_from("transformers", m) for m in modules)
            return False if is_usual else None
        is_pytorchs = any(isinstance(module, nn.MultiheadAttention) for module in modules)
        return True if is_pytorchs and name.endswith("key_padding_mask") else None

    def _may_be_of_another_sequence(self, mask: Tensor) -> bool:
        """The mask of a cross-attention hides keys, while the outputs' rows are its queries."""
        if any(_LEARNED_QUERIES.search(name) for name, _ in self._model.named_parameters()):
            return True
        if self._has_decoder or _is_from("transformers", self._model):
            return False
        shapes = (tuple(mask.shape), tuple(mask.shape[::-1]))
        data = (tensor for name, tensor in self._tensors if not _ABOUT_TOKENS.search(name))
        return len({id(tensor) for tensor in data if tuple(tensor.shape[:2]) in shapes}) > 1

    def _masks(self, names: Sequence[str]) -> Iterator[_Mark]:
        for name in names:
            if not (masks := self._matrices(name)):
                continue
            hidden = hidden_by_mask(masks[0], self._mark_of_padding(name, masks[0]))
            if len(masks) == 1 and hidden is not None and not hidden.any():
                continue
            is_sure = len(masks) == 1 and not self._may_be_of_another_sequence(masks[0])
            yield _Mark(name, hidden if is_sure else None, is_of_an_input=True)

    def _labels(self) -> Iterator[_Mark]:
        """Without a decoder, ignored labels may be those of real text, so the tokens must agree."""
        labels, tokens = self._matrices("labels"), self._matrices("input_ids")
        if len(labels) != 1:
            return
        hidden = after_last_label(labels[0])
        if not self._has_decoder:
            filler = getattr(getattr(self._model, "config", None), "pad_token_id", None)
            if not isinstance(filler, int) or [t.shape for t in tokens] != [hidden.shape]:
                return
            hidden &= tokens[0].to(hidden.device) == filler
        if hidden.any():
            yield _Mark("labels", hidden)

    def _marks_of(self, name: str) -> list[_Mark]:
        leaf = name.rpartition(".")[2]
        if _OTHER_MODALITY.search(name):
            return []
        if not self._has_decoder or leaf.startswith("encoder_"):
            return self._inputs
        return self._decoders if _DECODERS_OUTPUTS.match(leaf) else []

    def _rows(self, name: str, values: Tensor, mark: _Mark) -> Tensor | None:
        """The mark, laid over the output's two leading axes. None if it is unsure which way."""
        hidden, shape = mark.hidden, values.shape[:2]
        if hidden is None or (mark.source, name) in self._unconfirmed:
            return None
        if self._gives_last_rows:
            hidden = hidden[:, -shape[1] :]
        if hidden.shape == hidden.T.shape == shape and any(
            getattr(module, "batch_first", None) is False for module in self._model.modules()
        ):
            # Code of the user's may have put the batch first again.
            is_sure = self._is_pytorchs and name in ("output", "output[0]")
            return hidden.T if is_sure else None
        return next((rows for rows in (hidden, hidden.T) if rows.shape == shape), None)

    def _found(self, name: str, values: Tensor) -> Iterator[tuple[str, Tensor | None]]:
        """Each mark's source, with the rows that it hides, or with None if it is in doubt."""
        for mark in self._marks_of(name) if values.dim() == 3 else ():
            rows = self._rows(name, values, mark)
            if rows is None or rows.any():
                yield mark.source, rows

    def _masked_inputs(self, hidden: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each input that the mask fits, with the positions that it would hide there."""
        data = {id(t): t for name, t in self._tensors if not _ABOUT_TOKENS.search(name)}
        for tensor in (t for t in data.values() if t.dim() > 1):
            last = hidden[:, -tensor.shape[1] :] if self._gives_last_rows else hidden
            ways = (last, hidden.T)
            yield from ((tensor, w) for w in ways if w.shape == tensor.shape[:2] and w.any())

    def confirm(self, outputs: Mapping[str, Tensor], probe: Probe) -> None:
        """From now on, a mask hides rows only if those alone move with the masked positions.

        Names and shapes cannot tell that: an output may be as long as the mask by chance.
        """
        for mark in (*self._inputs, *self._decoders):
            if not mark.is_of_an_input or mark.hidden is None:
                continue
            found = ((n, dict(self._found(n, v)).get(mark.source)) for n, v in outputs.items())
            claims = {name: rows for name, rows in found if rows is not None}
            for given, positions in self._masked_inputs(mark.hidden):
                for name, changes in probe.changes(given, positions).items() if claims else ():
                    if name in claims and moves_only(changes, claims[name]):
                        del claims[name]
            self._unconfirmed |= {(mark.source, name) for name in claims}

    def of(self, name: str, values: Tensor) -> Tensor | None:
        """Marks the padded rows of an output with a batch, a sequence and features."""
        found = [
            rows.to(values.device) for _, rows in self._found(name, values) if rows is not None
        ]
        rows = torch.stack(found).any(0) if found else None
        return None if rows is None or rows.all() else rows

    def left_out(self, name: str, values: Tensor) -> LeftOut:
        hidden, found = self.of(name, values), dict(self._found(name, values))
        used = [] if hidden is None else [key for key, rows in found.items() if rows is not None]
        unused = [source for source, rows in found.items() if rows is None]
        return LeftOut(0 if hidden is None else int(hidden.sum()), used, unused)
