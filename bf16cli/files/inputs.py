"""Opens an INPUT: recognises the file by its content, then applies :NAME and @TYPE."""

import re
import stat
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from bf16cli.errors import InputError, suggestion
from bf16cli.files import bits, npy, pytorch, safetensors, sharded
from bf16cli.files.operands import names_a_file, parse_operand, typed_tensor
from bf16cli.files.storage import Blob, DiskFile, Spool
from bf16cli.files.tensor import ReadOptions, Request, Source, Tensor
from bf16cli.floats.formats import Format
from bf16cli.text import counted, listed, quoted, typed

_HEAD = 4096
_ZIP_MAGICS = (b"PK\x03\x04", b"PK\x05\x06")
_OTHER_KINDS: Mapping[bytes, str] = {
    b"version https://git-lfs": "a Git LFS pointer, not the data itself. Run: git lfs pull",
    b"\x1f\x8b\x08": "compressed with gzip. Unpack it first, or use: <(gunzip -c FILE)",
    b"\x89HDF": "an HDF5 file, which bf16 cannot read. Save the array as .npy",
    b"GGUF": "a GGUF file, which bf16 cannot read. Use the model's safetensors",
    b"PAR1": "a Parquet file, which bf16 cannot read. Save the column as .npy or CSV",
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
    for magic, kind in _OTHER_KINDS.items():
        if head.startswith(magic):
            raise InputError(f"{request.place} is {kind}")
    if safetensors.recognises(head):
        return safetensors.read(blob, request)
    return None


def _read_shard(path: Path, options: ReadOptions) -> Source:
    blob, request = DiskFile(path), Request(str(path), options)
    return _read_container(blob, request) or safetensors.read(blob, request)


def _read_blob(blob: Blob, request: Request) -> Source:
    def read_index(weight_map: object) -> Source:
        if not isinstance(blob, DiskFile):
            raise InputError(
                "A checkpoint's index must be a file, so that its shards can be found."
            )
        return sharded.read(
            weight_map, blob.path, request, lambda p: _read_shard(p, request.options)
        )

    if source := _read_container(blob, request):
        return source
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
    return replace(source, tensors=[chosen], is_checkpoint=False)


def _note_unapplied_scales(source: Source, request: Request) -> None:
    has_fp8 = any(t.element.fmt and t.element.fmt.width == 8 for t in source.tensors)
    scales = [t.name for t in source.tensors if re.search(r"scale(_inv)?$", t.name)]
    if has_fp8 and scales:
        request.note(
            f"8-bit values are read as stored; a scale such as {scales[0]} is not applied."
        )


def _settle_types(source: Source, request: Request, may_be_bits: bool) -> Source:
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
    if may_be_bits and not request.as_integers:
        bits.refuse_if_ambiguous(tensor, request)
    return source


def only_tensor(source: Source, other_way: str = "") -> Tensor:
    """The one tensor of a source that must have exactly one."""
    tensor = source.tensors[0]
    if len(source.tensors) > 1:
        kind = "tensor" if tensor.has_shape else "column"
        example = next((t for t in source.tensors if t.element.is_float), tensor)
        raise InputError(
            f"{tensor.label.removesuffix(':' + tensor.name)} has"
            f" {counted(len(source.tensors), kind)}: {listed([t.name for t in source.tensors])}."
            f" Name one, as in {typed(example.label)}{other_way and ' ' + other_way}"
        )
    if tensor.element.name == "untyped":
        types = "@e4m3 or @e5m2" if tensor.element.storage.itemsize == 1 else "@f32"
        raise InputError(
            f"{tensor.label} holds untyped bytes, which is ambiguous: several formats are saved so."
            f" Name the type: {typed(tensor.label)}{types}"
        )
    if tensor.element.is_opaque:
        raise InputError(f"{tensor.label} holds {tensor.element.name}, which bf16 cannot read.")
    return tensor


class Inputs:
    """Opens the operands of one command. It reads each stream once, however often it is named."""

    def __init__(self, options: ReadOptions) -> None:
        self.options = options
        # Every file that was opened, so that no output replaces one.
        self.paths: list[Path] = []
        self.awaits_keyboard = False
        self._streams: dict[str, Spool] = {}

    def use_format(self, fmt: Format) -> None:
        self.options = replace(self.options, fmt=fmt)

    def _blob(self, request: Request) -> Blob:
        if request.path != "-":
            path = Path(request.path)
            path = sharded.entry_file(path) if path.is_dir() else path
            self.paths.append(path)
            mode = path.stat().st_mode
            if stat.S_ISREG(mode):
                return DiskFile(path)
            if not stat.S_ISFIFO(mode):
                raise InputError(f"{path} is a device. Give a file, a pipe, or - for stdin.")
        if request.path not in self._streams:
            spool = self._streams[request.path] = Spool()
            task, progress = f"reading {request.place}", self.options.progress
            if request.path == "-":
                self.paths.append(Path("/dev/stdin"))
                self.awaits_keyboard = sys.stdin.isatty()
                spool.append_stream(sys.stdin.buffer, progress, task)
                self.awaits_keyboard = False
            else:
                with open(request.path, "rb") as stream:
                    spool.append_stream(stream, progress, task)
        return self._streams[request.path]

    def source(self, operand: str) -> Source:
        request = parse_operand(operand, self.options)
        if not names_a_file(request.path):
            return Source([typed_tensor(request)])
        source = _read_blob(self._blob(request), request)
        self.paths += source.paths
        _note_unapplied_scales(source, request)
        # An .npz is often a handful of dumped arrays, where a checkpoint's integers are indexes.
        may_be_bits = not source.is_checkpoint or request.suffix == ".npz"
        if request.name is not None:
            source = _select(source, request)
        if not any(tensor.count for tensor in source.tensors):
            raise InputError(f"{request.label} is empty: it has no elements.")
        source = _settle_types(source, request, may_be_bits)
        if not source.is_checkpoint:
            only_tensor(source)
        return source

    def tensor(self, operand: str) -> Tensor:
        return only_tensor(self.source(operand))
