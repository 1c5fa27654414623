"""The constants of an ONNX model, through the onnx package. External data is read in chunks."""

import math
from collections import ChainMap
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from bf16cli.errors import InputError
from bf16cli.files.disk import DiskFile, path_beside
from bf16cli.files.extras import library, reporting_damage
from bf16cli.files.request import ReadRequest, is_shape
from bf16cli.formats.scaled import FP8_BLOCK, PER_ROW, PER_TENSOR, Block
from bf16cli.tensors.dequantiser import Dequantiser
from bf16cli.tensors.packing import packed_size, unpacking
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import (
    MAX_RANK,
    MAX_TENSORS,
    Quantised,
    Source,
    Tensor,
    computed_from,
    element_named,
    unreadable,
    unscaled,
)
from bf16cli.tensors.tiling import Tiling
from bf16cli.tensors.views import broadcast, in_memory
from bf16cli.text import counted, shape_text

_KIND = "an ONNX model"
# Protobuf's own limit. Larger models keep their weights in external files.
_MAX_MODEL = 2 << 30
# Stands for any input that is not a constant. No name in a model holds a zero byte.
_COMPUTED = "\0"
_LINEAR = ("DequantizeLinear", "QuantizeLinear")


class _Node(NamedTuple):
    op: str
    # A constant has the name of its tensor here, and an input that is left out is "".
    inputs: tuple[str, ...]
    # These matter only to DequantizeLinear.
    axis: int
    block_size: int


class _Model:
    """The constants and the nodes of a model's graph and of its subgraphs."""

    def __init__(self, onnx: Any, file: DiskFile, request: ReadRequest) -> None:
        self._onnx, self._file, self._request = onnx, file, request
        self._data_files: dict[str, DiskFile] = {}
        self.tensors: dict[str, Tensor] = {}
        self.nodes: list[_Node] = []

    def add_graph(self, graph: Any, outer: ChainMap[str, str]) -> None:
        """`outer` maps the names that the enclosing graphs define to those of their tensors."""
        scope = outer.new_child({value.name: _COMPUTED for value in graph.input})
        constants = [(proto.name, proto) for proto in graph.initializer]
        for node in graph.node:
            if node.op_type == "Constant":
                constants += [(node.output[0], a.t) for a in node.attribute if a.HasField("t")]
        for given, proto in constants:
            name = scope[given] = self._free_name(given)
            self.tensors[name] = self._tensor(proto, name)
        for sparse in graph.sparse_initializer:
            name = scope[sparse.values.name] = self._free_name(sparse.values.name)
            label = f"{self._request.path}:{name}"
            why = f"{label} is sparse, which bf16 cannot read."
            self.tensors[name] = unreadable(name, label, tuple(sparse.dims), "sparse", why)
        for node in graph.node:
            settings = {attribute.name: attribute.i for attribute in node.attribute}
            inputs = tuple(name and scope.get(name, _COMPUTED) for name in node.input)
            axis, block_size = settings.get("axis", 1), settings.get("block_size", 0)
            self.nodes.append(_Node(node.op_type, inputs, axis, block_size))
            for attribute in node.attribute:
                if attribute.HasField("g"):
                    self.add_graph(attribute.g, scope)

    def _free_name(self, name: str) -> str:
        """The two branches of an If may use one name for different constants."""
        if len(self.tensors) >= MAX_TENSORS:
            raise InputError(f"{self._request.place} has over {MAX_TENSORS:,} tensors, the limit.")
        return f"{name}#{len(self.tensors)}" if name in self.tensors else name

    def _data_file(self, location: str) -> DiskFile:
        if location not in self._data_files:
            path = path_beside(self._file.path, location, "data file")
            self._data_files[location] = self._request.open_file(path)
        return self._data_files[location]

    def _tensor(self, proto: Any, name: str) -> Tensor:
        onnx, label, shape = self._onnx, f"{self._request.path}:{name}", tuple(proto.dims)
        if not is_shape(shape):
            shown = shape_text(shape[:MAX_RANK])
            raise InputError(f"{label} is damaged: it has the shape {shown}.")
        dtype = onnx.helper.tensor_dtype_to_np_dtype(proto.data_type).name
        element = element_named(dtype)
        if element is None:
            why = f"{label} holds {dtype}, which bf16 cannot read."
            return unreadable(name, label, shape, dtype, why)
        if proto.data_location != onnx.TensorProto.EXTERNAL:
            return replace(in_memory(name, onnx.numpy_helper.to_array(proto), element), label=label)
        where = {entry.key: entry.value for entry in proto.external_data}
        file, offset = self._data_file(where["location"]), int(where.get("offset", 0))
        needed = packed_size(math.prod(shape), element.width)
        if int(where.get("length", needed)) != needed or not 0 <= offset <= file.size - needed:
            raise InputError(
                f"{label} needs {needed:,} bytes at offset {offset:,} of {file.path}, which is"
                " truncated or belongs to another model."
            )
        read = file.reader(offset, element.storage)
        read = unpacking(read, element.width) if element.width < 8 else read
        return Tensor(name, label, shape, element, read, is_forkable=True)


def _in_blocks(shape: tuple[int, ...], node: _Node) -> tuple[tuple[int, ...], Block]:
    """A shape for the same elements in which the node's blocks lie along the last two axes."""
    axis = node.axis % len(shape)
    outer, length, inner = math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
    if node.block_size <= 0:
        return (outer, length, inner), PER_ROW
    if inner == 1:
        return (outer, length), (1, node.block_size)
    return (outer, length, inner), (node.block_size, 1)


def _dequantiser(stored: Tensor, node: _Node, parts: list[Tensor]) -> Dequantiser:
    """`parts` are the scale, and the zero point if there is one."""
    is_one_block = all(part.count == 1 for part in parts)
    shape, block = (
        ((1, stored.count), PER_TENSOR) if is_one_block else _in_blocks(stored.shape or (1,), node)
    )
    grid = (*shape[:-2], *Tiling.of(shape, block).grid)

    def for_each_block(part: Tensor) -> Tensor:
        if part.count == math.prod(grid):
            return part
        # It is one value for all blocks, or one for each position along the node's axis.
        return broadcast(replace(part, shape=(part.count, 1)), grid)

    scale, *zero_point = map(for_each_block, parts)
    return Dequantiser(replace(stored, shape=shape), block, scale, next(iter(zero_point), None))


def _dequantised(stored: Tensor, node: _Node, tensors: Mapping[str, Tensor]) -> Tensor:
    """(x - zero point) * scale, with one scale for the tensor, for each slice or for each block."""
    names = [name for name in node.inputs[1:] if name]
    # The scale, and the zero point if there is one.
    parts = [tensors[name] for name in names if name in tensors and not tensors[name].refusal]
    if stored.refusal or not parts or len(parts) < len(names):
        return unscaled(stored, f"is quantised {stored.dtype}, whose scale bf16 cannot apply here.")
    shape, block = stored.shape or (1,), node.block_size
    axis = node.axis % len(shape)
    wanted: tuple[int, ...] = (shape[axis],)
    if block > 0:
        wanted = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
    if wrong := next((part for part in parts if part.count != 1 and part.shape != wanted), None):
        found = f"{wrong.name} is {shape_text(wrong.shape)}, not {shape_text(wanted)}"
        return unscaled(stored, f"has a scale of the wrong shape: {found}.")
    bits = sum(part.stored_bits for part in (stored, *parts))
    element = stored.element.fmt
    fmt = replace(FP8_BLOCK, element=element, block=PER_TENSOR) if element else None
    quantised = Quantised(f"scaled {stored.dtype}", bits, block=PER_TENSOR, fmt=fmt)
    return computed_from(stored, _dequantiser(stored, node, parts).reader(), quantised=quantised)


def _is_narrow(tensor: Tensor) -> bool:
    """Whether it is stored as quantised weights are. Exporters keep masks as uint8."""
    if tensor.refusal:
        return "int" in tensor.dtype
    if tensor.element.storage.itemsize > 1 or tensor.dtype == "bool" or tensor.count < 2:
        return False
    return tensor.dtype != "uint8" or any(part.max() > 1 for part in tensor.chunks())


def _weight(tensor: Tensor, users: list[_Node], tensors: Mapping[str, Tensor]) -> Tensor:
    """A narrow constant has a meaning only if all its users dequantise it in one way."""
    ways = {n for n in users if n.op == "DequantizeLinear" and n.inputs[0] == tensor.name}
    others = [node for node in users if node not in ways]
    if len(ways) > 1:
        why = f"is dequantised in {len(ways)} different ways, and so is not one weight"
    elif others and _is_narrow(tensor):
        why = f"holds {tensor.dtype} for {others[0].op}, where bf16 cannot tell what scales it"
    else:
        return _dequantised(tensor, ways.pop(), tensors) if ways else tensor
    return unscaled(tensor, f"{why}. Use the model's float export.")


def _weights(model: _Model) -> list[Tensor]:
    """The constants, without those that serve only as a scale or a zero point."""
    users: dict[str, list[_Node]] = {}
    scales = set[str]()
    for node in model.nodes:
        for position, name in enumerate(node.inputs):
            if position and node.op in _LINEAR:
                scales.add(name)
            else:
                users.setdefault(name, []).append(node)
    return [
        _weight(tensor, users.get(name, []), model.tensors)
        for name, tensor in model.tensors.items()
        # A zero point that an integer operator shares is still no weight.
        if name not in scales or (name in users and not _is_narrow(tensor))
    ]


def read(blob: Blob, request: ReadRequest) -> Source:
    assert isinstance(blob, DiskFile)  # Only such a file is recognised by its suffix.
    onnx = library("onnx", request.place, _KIND)
    if blob.size > _MAX_MODEL:
        raise InputError(f"{request.place} has over 2 GiB, which no ONNX model file can.")
    model = _Model(onnx, blob, request)
    with reporting_damage(request.place, _KIND):
        with blob.opened() as file:
            proto = onnx.load(file, format="protobuf", load_external_data=False)
        model.add_graph(proto.graph, ChainMap())
        for function in proto.functions:
            body = onnx.helper.make_graph(function.node, function.name, [], [])
            model.add_graph(body, ChainMap())
        weights = _weights(model)
    if (scales := len(model.tensors) - len(weights)) and request.name is None:
        request.note(f"left out its scales and zero points: {counted(scales, 'constant')}.")
    left_out = ("graph", *(entry.key for entry in proto.metadata_props))
    return Source(weights, is_checkpoint=True, left_out=left_out)
