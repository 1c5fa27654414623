"""A call's input as a batch of sequences, and the row of each output that belongs to each token."""

import re
from typing import NamedTuple

import numpy as np

from bf16cli.commands.diff.recorded import Call, Input, Output

_NAMES_PADDING = re.compile(r"^(key_)?pad(ding)?_mask$|^(seq_|input_)?len(gth)?s$", re.I)


class Tokens(NamedTuple):
    # One number for each token. A vector or an image is one token.
    ids: np.ndarray
    is_kept: np.ndarray
    are_integers: bool
    # Whether an argument's name says that the others are padding, and it can mean no other input.
    is_named_padding: bool = False

    def rows_of(self, output: Output) -> tuple[np.ndarray, int] | None:
        """The number of the output's row for each token, or -1, and the width of a row."""
        shape, (count, length) = output.wide.shape, self.ids.shape
        rows, kept = np.full((count, length), -1), int(self.is_kept.sum())
        if shape[:2] == (count, length) or shape[:1] == (count * length,):
            rows, total = np.arange(count * length).reshape(count, length), count * length
        elif shape[:1] == (kept,) != (count,) or shape[:2] == (1, kept):
            rows[self.is_kept], total = np.arange(kept), kept
        elif shape[:1] != (count,) or len(shape) > 3:
            return None
        elif len(shape) < 3:
            # One row for a whole sequence belongs to its last token.
            last = length - 1 - self.is_kept[:, ::-1].argmax(1)
            rows[np.arange(count), last], total = np.arange(count), count
        else:
            total, common = count * shape[1], min(length, shape[1])
            numbers = np.arange(total).reshape(count, -1)
            # A language model may give only its last logits. Other models shorten from the start.
            if shape[1] == 1 or (self.are_integers and common < length):
                rows[:, -common:] = numbers
            else:
                rows[:, :common] = numbers[:, :common]
        return rows, output.wide.size // total


def _hashes(values: np.ndarray, axes: int) -> np.ndarray:
    """One for each index of the first axes. That of an image is the same in any layout."""
    rows = (values.astype(np.float32) + np.float32(0)).reshape(*values.shape[:axes], -1)
    bits = np.ascontiguousarray(np.sort(rows) if values.ndim > 3 else rows).view(np.uint32)
    factors = np.random.default_rng(0).integers(1 << 62, size=bits.shape[-1])
    return np.asarray(bits.astype(np.int64) @ factors)


def _is_padding(is_kept: np.ndarray) -> bool:
    """Whether each sequence keeps one unbroken run of tokens."""
    starts = np.diff(is_kept.astype(np.int8), axis=1, prepend=0) > 0
    return bool((starts.sum(1) == 1).all())


def _hides_only_filler(ids: np.ndarray, is_kept: np.ndarray) -> bool:
    return len(np.unique(ids[~is_kept])) <= 1


def _kept_by(given: Input, ids: np.ndarray, has_cache: bool) -> np.ndarray | None:
    """The tokens that an argument keeps, if it can be read as padding."""
    values, name, (count, length) = given.values, given.name.lower(), ids.shape
    if values.shape == (count,) and re.search("lengths?$|lens$", name):
        return np.asarray(np.arange(length) < values[:, None]) if values.max() <= length else None
    is_mask = "mask" in name and values.ndim == 2 and np.isin(values, (0, 1)).all()
    if not is_mask or len(values) != count or values.shape[1] < length:
        return None
    if values.shape[1] > length and not has_cache:
        return None
    # PyTorch's key_padding_mask marks the padding, and most other masks mark the tokens.
    readings = [values == 0, values == 1] if "pad" in name else [values == 1, values == 0]
    # With a cache, the mask covers the earlier tokens too.
    options = [each[:, -length:] for each in readings if _is_padding(each)]
    if len(options) > 1 and "pad" in name and "key_pad" not in name:
        # Libraries disagree on what a padding_mask marks, so the tokens must tell.
        options = [each for each in options if _hides_only_filler(ids, each)]
    return next(iter(options), None)


def tokens_of(call: Call, batch: int | None = None) -> Tokens | None:
    """`batch` is the number of sequences in the call that this one continues."""
    inputs = sorted(call.main_inputs, key=lambda each: "decoder" not in each.name)
    if not inputs or not (values := inputs[0].values).ndim:
        return None
    are_integers = values.dtype.kind != "f"
    if are_integers and values.ndim <= 2:
        ids = values.astype(np.int64)
    else:
        ids = _hashes(values, 2 if values.ndim == 3 else 1)
    if ids.ndim == 1:
        ids = ids[:, None] if len(ids) == batch else ids[None]
    is_decoder = "decoder" in inputs[0].name
    masks = (e for e in call.inputs if e.is_auxiliary and ("decoder" in e.name) == is_decoder)
    has_padding = any(output.padding is not None for output in call.outputs)
    for mask in sorted(masks, key=lambda each: not each.name.endswith("attention_mask")):
        is_kept = _kept_by(mask, ids, call.follows is not None)
        if is_kept is not None:
            is_named = len(inputs) == 1 and bool(_NAMES_PADDING.search(mask.name))
            # Any other mask may mark what is to be painted or scored, so it must hide only filler.
            if is_named or has_padding or _hides_only_filler(ids, is_kept):
                return Tokens(ids, is_kept, are_integers, is_named)
    return Tokens(ids, np.ones(ids.shape, bool), are_integers)
