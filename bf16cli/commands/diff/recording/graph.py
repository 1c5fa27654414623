"""The nodes of one side, and which of them each living tensor is."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from operator import or_
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.recorded import Location, Node, Recording, TokenAxes
from bf16cli.commands.diff.recording.fingerprints import (
    LARGEST_TABLE,
    array_of,
    fingerprints_of,
    moments_of,
)
from bf16cli.commands.diff.tolerances import distance
from bf16cli.dispatch.shadow_store import ShadowStore
from bf16cli.dispatch.values import is_plain

# A node lists no more weights than this, and no more constants.
_MOST_NAMES = 8
# Roughly what a node takes without its fingerprints.
_NODE_BYTES = 1000


@dataclass
class _Contents:
    """The node that last wrote to a storage, and those of the views that were made since."""

    writer: int
    views: dict[Any, int] = field(default_factory=dict)


def _layout(tensor: Tensor) -> Any:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class Graph:
    """It lasts from one model call to the next, and so do its shadows."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.nodes = recording, recording.nodes
        self.wide_dtype = torch.float64 if recording.wide_dtype == "f64" else torch.float32
        # How many tokens the inputs have in a sequence.
        self.lengths: set[int] = set()
        self.shadows = ShadowStore(self.wide_dtype)
        self._contents: WeakKeyDictionary[Any, _Contents] = WeakKeyDictionary()
        # The bytes of all that the recording holds.
        self.kept_bytes = 0

    def number_of(self, tensor: Tensor) -> int | None:
        contents = self._contents.get(tensor.untyped_storage()) if is_plain(tensor) else None
        return contents.views.get(_layout(tensor), contents.writer) if contents else None

    def is_computed(self, tensor: Tensor) -> bool:
        """Whether a model call had a part in its values, so that it is no input and no weight."""
        contents = self._contents.get(tensor.untyped_storage()) if is_plain(tensor) else None
        return contents is not None and bool(self.nodes[contents.writer].parents)

    def wide(self, tensor: Tensor) -> Tensor:
        return shadow.values if (shadow := self.shadows.find(tensor)) else tensor

    def new_node(self, location: Location, tensor: Tensor, parents: Sequence[int] = ()) -> Node:
        """It inherits from its parents, and is not in the graph until it is added."""
        made_from = [self.nodes[parent] for parent in parents]
        tables = [parent for parent in made_from if not parent.is_data]
        weights = (name for table in tables for name in table.weights)
        constants = {id(each): each for table in tables for each in table.constants}
        return Node(
            location,
            len(self.recording.calls) - 1,
            tensor.numel(),
            tuple(dict.fromkeys(parents)),
            is_data=any(parent.is_data for parent in made_from),
            is_coarse=any(parent.is_coarse for parent in made_from),
            token_axes=reduce(or_, (parent.token_axes for parent in made_from), TokenAxes.NONE),
            weights=tuple(dict.fromkeys(weights))[:_MOST_NAMES],
            constants=tuple(
                sorted(constants.values(), key=lambda c: not c.is_rounded)[:_MOST_NAMES]
            ),
        )

    def add(self, node: Node, tensor: Tensor, is_view: bool = False) -> int:
        number, storage = len(self.nodes), tensor.untyped_storage()
        self.nodes.append(node)
        self.kept_bytes += _NODE_BYTES
        if is_view and storage in self._contents:
            self._contents[storage].views[_layout(tensor)] = number
        else:
            self._contents[storage] = _Contents(number)
        return number

    def add_alias(self, tensor: Tensor, number: int) -> None:
        """The tensor is a view with all the rows of that node."""
        if contents := self._contents.get(tensor.untyped_storage()):
            contents.views[_layout(tensor)] = number

    def measure(self, node: Node, tensor: Tensor) -> None:
        """Gives a node of data its noise and fingerprints, and a table its moments."""
        if not tensor.is_floating_point() or not node.size:
            return
        wide = self.wide(tensor)
        if not node.is_data:
            if node.size <= LARGEST_TABLE:
                node.moments = moments_of(array_of(wide))
            return
        values = array_of(wide)
        if wide is not tensor:
            node.noise = distance(array_of(tensor), values)
        if node.size < thresholds.FEW_VALUES:
            node.noise = max([node.noise, *(self.nodes[parent].noise for parent in node.parents)])
        if (
            values.ndim > 1
            and 1 < values.shape[-1] < thresholds.MIN_WIDTH
            and not node.has_channels
        ):
            # Such as a router's weights for its top 2. They are found as a whole.
            values = values.ravel()
        axes = [-1, 1] if node.has_channels else [-1] if values.ndim else []
        node.fingerprints = tuple(filter(None, (fingerprints_of(values, axis) for axis in axes)))
        for prints in node.fingerprints:
            self.kept_bytes += prints.norms.nbytes + 2 * prints.in_order.nbytes

    def carry(self, source: Tensor, target: Tensor) -> None:
        """Gives `target` the node and the shadow of `source`, which stands for it."""
        number = self.number_of(source)
        if number is None or source.untyped_storage() is target.untyped_storage():
            return
        self._contents.setdefault(target.untyped_storage(), _Contents(number)).writer = number
        self.add_alias(target, number)
        if shadow := self.shadows.find(source):
            # An expanded tensor has one place for many elements.
            once = tuple(slice(None) if stride else slice(1) for stride in target.stride())
            self.shadows.create(target[once], shadow.values[once].clone())
        else:
            self.shadows.forget(target)
