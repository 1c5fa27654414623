"""Opens an INPUT operand: reads its file or stream, then applies :NAME and @TYPE."""

import stat
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from bf16cli.errors import InputError, suggestion
from bf16cli.files import bit_patterns, readers
from bf16cli.files.dequantising import refuse_unscaled, weights_of
from bf16cli.files.disk import DiskFile
from bf16cli.files.operands import names_a_file, parse_operand, typed_tensor
from bf16cli.files.quantisation_signs import SCALE_OF_WEIGHT, is_named_as_a_model
from bf16cli.files.request import ReadOptions, ReadRequest, refuse_empty
from bf16cli.tensors.storage import Blob, Spool
from bf16cli.tensors.tensor import Source, Tensor, only_tensor
from bf16cli.text import listed, quoted

# Finding the nearest name takes long among more than this.
_MOST_SUGGESTED = 5000


def _named(source: Source, name: str, place: str) -> Tensor:
    names = [tensor.name for tensor in source.tensors]
    if name not in names:
        held = "It holds one array." if names == [place] else f"It holds {listed(names)}."
        advice = suggestion(name, names[:_MOST_SUGGESTED])
        raise InputError(f"{place} has no tensor {quoted(name)}.{advice} {held}")
    return source.tensors[names.index(name)]


def _selected(stored: Source, path: Path | None, request: ReadRequest) -> Source:
    """All the weights, or the one tensor that the request names."""
    name, place = request.name, request.place
    if name is None:
        return weights_of(stored, path, request)
    if request.bits_of or request.as_integers:
        return Source([_named(stored, name, place)])
    weights = weights_of(stored, path, request)
    if stored.gguf_settings and stored.tensors and all(t.name != name for t in stored.tensors):
        from bf16cli.files.gguf_names import as_in_the_original

        # It may be the original's name. Otherwise the error is that there is no such tensor.
        with suppress(InputError):
            weights = as_in_the_original(weights, [name])
    # A scale, or the packed bytes of a weight, can be asked for as it is stored.
    is_weight = any(t.name == name for t in weights.tensors) and not SCALE_OF_WEIGHT.fullmatch(name)
    if is_weight or all(tensor.name != name for tensor in stored.tensors):
        return Source([_named(weights, name, place)])
    part = _named(stored, name, place)
    bit_patterns.refuse_if_ambiguous(part, request.options.fmt)
    return Source([part])


def _with_type_applied(source: Source, request: ReadRequest) -> Source:
    """In a checkpoint, @TYPE applies only to the tensors that can hold its bit patterns."""
    if not (element := request.bits_of):
        return source
    tensors = [
        bit_patterns.reinterpreted(tensor, element, request.big_endian)
        if not source.is_checkpoint or bit_patterns.can_hold_bits(tensor, element)
        else tensor
        for tensor in source.tensors
    ]
    return replace(source, tensors=tensors)


class Inputs:
    """Opens the operands of one call. It reads each stream once, however often it is named."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        self._files: list[DiskFile] = []
        self._streams: dict[str, Spool] = {}

    @property
    def paths(self) -> list[Path]:
        """Every file that was opened, so that no output replaces one."""
        return [file.path for file in self._files] + [Path("/dev/stdin")] * ("-" in self._streams)

    def confirm_unchanged(self) -> None:
        for file in self._files:
            file.confirm_unchanged()

    def _open_file(self, path: Path) -> DiskFile:
        self._files.append(DiskFile(path))
        return self._files[-1]

    def _blob(self, request: ReadRequest) -> Blob:
        if request.path != "-":
            path = Path(request.path)
            mode = path.stat().st_mode
            if stat.S_ISREG(mode):
                return self._open_file(path)
            if not stat.S_ISFIFO(mode):
                raise InputError(f"{path} is a device. Give a file, a pipe, or - for stdin.")
        if request.path not in self._streams:
            spool = self._streams[request.path] = Spool()
            is_stdin = request.path == "-"
            with nullcontext(sys.stdin.buffer) if is_stdin else open(request.path, "rb") as stream:
                spool.append_stream(stream, self.options.reporter, f"reading {request.place}")
        return self._streams[request.path]

    def _folder(self, request: ReadRequest) -> Source:
        from bf16cli.files.model_folder import read_folder

        def read_file(path: Path, part: ReadRequest) -> tuple[Source, list[Path]]:
            first = len(self._files)
            source = self._file(self._blob(replace(part, path=str(path))), part)
            return source, [file.path for file in self._files[first:]]

        return read_folder(request, read_file)

    def source(self, operand: str) -> Source:
        request = replace(parse_operand(operand, self.options), open_file=self._open_file)
        if not names_a_file(request.path):
            return Source([typed_tensor(request)])
        if request.path != "-" and Path(request.path).is_dir():
            return self._folder(request)
        return self._file(self._blob(request), request)

    def _file(self, blob: Blob, request: ReadRequest) -> Source:
        stored = readers.read(blob, request)
        path = blob.path if isinstance(blob, DiskFile) else None
        source = _selected(stored, path, request)
        if path and is_named_as_a_model(path):
            from bf16cli.files.model_config import config_beside

            source = replace(source, config=partial(config_beside, path))
        refuse_unscaled(source)
        refuse_empty(source, request.label, request.options)
        if source.is_checkpoint:
            return _with_type_applied(source, request)
        (tensor,) = source.tensors
        if tensor.refusal:
            raise InputError(tensor.refusal)
        # An .npz is often a handful of dumped arrays, where a checkpoint's integers are indexes.
        is_dump = not stored.is_checkpoint or request.suffix == ".npz"
        if is_dump and not request.bits_of and not request.as_integers:
            bit_patterns.refuse_if_ambiguous(tensor, request.options.fmt)
        source = _with_type_applied(source, request)
        only_tensor(source)  # Refuses bytes that still have no type.
        return source

    def tensor(self, operand: str) -> Tensor:
        return only_tensor(self.source(operand))
