"""Opens an INPUT: recognises the file by its content, then applies :NAME and @TYPE."""

import re
import stat
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

from bf16cli.errors import InputError, suggestion
from bf16cli.files import bits, gguf, npy, onnx, pytorch, safetensors, sharded
from bf16cli.files.disk import DiskFile
from bf16cli.files.operands import names_a_file, parse_operand, typed_tensor
from bf16cli.files.quantised.checkpoint import (
    dequantised,
    is_narrow,
    refuse_unscaled,
    unknown_scheme,
)
from bf16cli.files.quantised.config import Config, config_in, in_other_shards
from bf16cli.files.request import ReadOptions, Request
from bf16cli.tensors.storage import Blob, Spool
from bf16cli.tensors.tensor import Source, Tensor, only_tensor
from bf16cli.text import listed, quoted, typed

_HEAD = 4096
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_OTHER_KINDS: Mapping[bytes, str] = {
    b"version https://git-lfs": "a Git LFS pointer, not the data itself. Run: git lfs pull",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it first, or use: <(gunzip -c FILE)",
    b"\x89HDF": "an HDF5 file, which bf16 cannot read. Save the array as .npy",
    b"PAR1": "a Parquet file, which bf16 cannot read. Save the column as .npy or CSV",
    b"ARROW1": "an Arrow file, which bf16 cannot read. Save the column as .npy or CSV",
    b"MATLAB 5.0": "a MATLAB file, which bf16 cannot read. Save the array as CSV",
    b"\x28\xb5\x2f\xfd": "compressed with zstd. Unpack it first, or use: <(zstdcat FILE)",
    b"\xfd7zXZ\x00": "compressed with xz. Unpack it first, or use: <(xzcat FILE)",
    b"\x89PNG": "a picture, which bf16 cannot read. Save its pixels as .npy",
}
# A config.json in the same folder describes the files that have such names, but not these kinds.
_MODEL_FILE, _OWN_SCALES = re.compile(r"model|\.index\.json$"), (".gguf", ".onnx", ".npz")
# These have no magic bytes, and their headers would pass for values in a raw dump.
_OTHER_SUFFIXES = {
    ".pb": "a protobuf",
    ".tflite": "a LiteRT model",
    ".msgpack": "a Flax checkpoint",
    ".ckpt": "a checkpoint that torch.save did not write",
    ".pkl": "a pickle",
    ".pickle": "a pickle",
}


def _read_zip(blob: Blob, request: Request) -> Source:
    from bf16cli.files import npz  # zipfile is slow to import, and few inputs need it.

    archive = npz.open_zip(blob, request.place)
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        return pytorch.read(blob, request, is_zip=True)
    if "xl/workbook.xml" in archive.namelist():
        raise InputError(f"{request.place} is an Excel workbook. Save the sheet as CSV.")
    return npz.read(archive, request)


def _read_container(blob: Blob, request: Request) -> Source | None:
    """The formats that describe themselves."""
    head = blob.bytes_at(0, _HEAD)
    if not head:
        raise InputError(f"{request.place} is empty.")
    if head.startswith(npy.MAGIC):
        return npy.read(blob, request)
    if head.startswith(_ZIP_MAGICS):
        return _read_zip(blob, request)
    if pytorch.LEGACY_MAGIC in head[:32]:
        return pytorch.read(blob, request, is_zip=False)
    if head.startswith(gguf.MAGIC):
        return gguf.read(blob, request)
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise InputError(f"{request.place} is {kind}")
    if safetensors.recognises(head):
        return safetensors.read(blob, request)
    if request.suffix in _OTHER_SUFFIXES:
        raise InputError(
            f"{request.place} is {_OTHER_SUFFIXES[request.suffix]}, which bf16 cannot read."
            " Save its tensors as safetensors or .npz."
        )
    return None


def _read_blob(blob: Blob, request: Request, open_file: Callable[[Path], DiskFile]) -> Source:
    def read_shard(path: Path) -> Source:
        shard, asked = open_file(path), Request(str(path), request.options)
        return _read_container(shard, asked) or safetensors.read(shard, asked)

    def read_index(weight_map: object) -> Source:
        if not isinstance(blob, DiskFile):
            raise InputError(
                "A checkpoint's index must be a file, so that its shards can be found."
            )
        return sharded.read(weight_map, blob.path, request, read_shard)

    if source := _read_container(blob, request):
        return source
    if isinstance(blob, DiskFile) and blob.path.suffix.lower() == ".onnx":
        return onnx.read(blob, request, open_file)
    from bf16cli.files.text import reader as text

    if text.is_text(blob.bytes_at(0, _HEAD), request):
        return text.read(blob, request, read_index)
    if request.suffix == ".safetensors":
        return safetensors.read(blob, request)
    if request.suffix in (".npy", ".npz", ".pt", ".pth") and not request.bits_of:
        raise InputError(
            f"{request.place} is truncated or damaged: it does not begin as a {request.suffix} file"
            f" does. If it is a raw dump, name its type: {typed(request.path + '@bf16')}"
        )
    return bits.read_raw(blob, request)


def _select(source: Source, request: Request) -> Source:
    names = [tensor.name for tensor in source.tensors]
    if request.name not in names:
        held = f"It holds {listed(names)}." if names != [request.place] else "It holds one array."
        advice = suggestion(request.name or "", names[:5000])
        raise InputError(
            f"{request.place} has no tensor {quoted(request.name or '')}.{advice} {held}"
        )
    chosen = source.tensors[names.index(request.name or "")]
    return Source([chosen])


def _weights(stored: Source, blob: Blob, request: Request) -> Source:
    """What the request selects. A name with a type, or a scale's name, gives what is stored."""
    if request.name is not None and (request.bits_of or request.as_integers):
        return _select(stored, request)
    config = Config()
    if stored.is_checkpoint and isinstance(blob, DiskFile) and blob.path.suffix not in _OWN_SCALES:
        is_model = bool(_MODEL_FILE.search(blob.path.name))
        if any(map(is_narrow, stored.tensors)):
            config = replace(config_in(blob.path.parent), elsewhere=in_other_shards(blob.path))
        elif is_model:
            config = config_in(blob.path.parent)
        if is_model and config.unknown_scheme and request.name is None:
            raise InputError(f"{request.place} {unknown_scheme(config)}")
    if request.name is None:
        return dequantised(stored, config, request.note)
    weights = dequantised(stored, config, lambda note: None)
    names = {tensor.name for tensor in weights.tensors}
    is_part = request.name not in names and any(t.name == request.name for t in stored.tensors)
    chosen = _select(stored if is_part else weights, request)
    if is_part and chosen.tensors[0].element.is_integer:
        bits.refuse_if_ambiguous(chosen.tensors[0], request.options.fmt)
    return chosen


def _settle_types(source: Source, request: Request, is_dump: bool) -> Source:
    element, big_endian = request.bits_of, request.big_endian
    if source.is_checkpoint:
        tensors = [
            bits.reinterpreted(t, element, big_endian)
            if element and bits.can_hold_bits(t, element)
            else t
            for t in source.tensors
        ]
        return replace(source, tensors=tensors)
    (tensor,) = source.tensors
    if element:
        return replace(source, tensors=[bits.reinterpreted(tensor, element, big_endian)])
    if is_dump and not request.as_integers:
        bits.refuse_if_ambiguous(tensor, request.options.fmt)
    return source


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

    def _blob(self, request: Request) -> Blob:
        if request.path != "-":
            path = Path(request.path)
            path = sharded.entry_file(path) if path.is_dir() else path
            mode = path.stat().st_mode
            if stat.S_ISREG(mode):
                return self._open_file(path)
            if not stat.S_ISFIFO(mode):
                raise InputError(f"{path} is a device. Give a file, a pipe, or - for stdin.")
        if request.path not in self._streams:
            spool = self._streams[request.path] = Spool()
            is_stdin = request.path == "-"
            with nullcontext(sys.stdin.buffer) if is_stdin else open(request.path, "rb") as stream:
                spool.append_stream(stream, self.options.host, f"reading {request.place}")
        return self._streams[request.path]

    def source(self, operand: str) -> Source:
        request = parse_operand(operand, self.options)
        if not names_a_file(request.path):
            return Source([typed_tensor(request)])
        blob = self._blob(request)
        whole = _read_blob(blob, request, self._open_file)
        source = _weights(whole, blob, request)
        refuse_unscaled(source)
        if not any(tensor.count for tensor in source.tensors):
            raise InputError(f"{request.label} is empty: it has no elements.")
        if not source.is_checkpoint and source.tensors[0].refusal:
            raise InputError(source.tensors[0].refusal)
        # An .npz is often a handful of dumped arrays, where a checkpoint's integers are indexes.
        source = _settle_types(source, request, not whole.is_checkpoint or request.suffix == ".npz")
        if not source.is_checkpoint:
            only_tensor(source)
        return source

    def tensor(self, operand: str) -> Tensor:
        return only_tensor(self.source(operand))
