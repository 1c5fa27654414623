"""Which tensors of a file are cast. The others are listed as skipped."""

import re

from bf16cli.tensors.tensor import Source, Tensor

# As optimizers name it: state.0.step in PyTorch, count in Optax, iterations in Keras.
_COUNTER = re.compile(r"(?:^|[._/])(?:steps?|count|iterations?)$")


def is_data(tensor: Tensor, source: Source) -> bool:
    """In a checkpoint, integers are indexes and masks. Alone they are numbers."""
    return tensor.element.is_float or not source.is_checkpoint


def is_scanned(tensor: Tensor, source: Source) -> bool:
    """A checkpoint's step counter is no data, though PyTorch keeps it in f32."""
    if not is_data(tensor, source):
        return False
    may_count = source.is_checkpoint and tensor.count == 1 and _COUNTER.search(tensor.name)
    return not (may_count and float(tensor.values(0, 1).item()).is_integer())
