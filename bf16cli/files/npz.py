"""NumPy's .npz: a zip of .npy members, each unpacked to a spool when it is first read."""

import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from bf16cli.errors import InputError
from bf16cli.files import npy, pytorch
from bf16cli.files.disk import DiskFile
from bf16cli.files.request import ReadRequest
from bf16cli.tensors.storage import Blob, Spool, deferred
from bf16cli.tensors.tensor import MAX_TENSORS, Reader, Source, Tensor, unreadable

_DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    ValueError,
    OSError,
)


@contextmanager
def _reporting_damage(place: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise InputError(
            f"{place} is a damaged or truncated zip archive ({error}). Save or copy it again."
        ) from None


def _open_zip(blob: Blob, place: str) -> zipfile.ZipFile:
    """It stays open, since members are unpacked later. Nothing else may read a spooled blob."""
    with _reporting_damage(place), blob.opened() as file:
        return zipfile.ZipFile(blob.path if isinstance(blob, DiskFile) else file)


def _read_members(archive: zipfile.ZipFile, request: ReadRequest) -> Source:
    spool = Spool()

    def member_tensor(member: zipfile.ZipInfo, name: str) -> Tensor:
        label = f"{request.path}:{name}"
        with _reporting_damage(request.place), archive.open(member) as file:
            header = npy.read_header(file, label)

        def unpack(dtype: np.dtype[Any]) -> Reader:
            with _reporting_damage(request.place), archive.open(member) as file:
                offset = spool.append_stream(file, request.options.reporter, f"unpacking {name}")
                if file.tell() != member.file_size:
                    raise EOFError(f"{name} ends early")
            return spool.reader(offset + header.length, dtype)

        def reader(dtype: np.dtype[Any]) -> Reader:
            return deferred(lambda: unpack(dtype))

        return npy.as_tensor(header, member.file_size, name, label, request, reader)

    with _reporting_damage(request.place):
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if len(members) > MAX_TENSORS:
            raise InputError(f"{request.place} has over {MAX_TENSORS:,} members, the limit.")
        if len(members) < len(archive.infolist()):
            raise InputError(f"{request.place} has two members of one name.")
        tensors = []
        for name, member in members.items():
            try:
                tensors.append(member_tensor(member, name))
            except InputError as error:
                tensors.append(unreadable(name, f"{request.path}:{name}", (), "other", str(error)))
    return Source(tensors, is_checkpoint=len(members) > 1)


def read(blob: Blob, request: ReadRequest) -> Source:
    """Only the names of its members tell an .npz from other zip archives."""
    archive = _open_zip(blob, request.place)
    pytorch.refuse_program(archive.namelist(), request.place)
    if any(name.endswith("/data.pkl") for name in archive.namelist()):
        return pytorch.read(blob, request)
    if "xl/workbook.xml" in archive.namelist():
        raise InputError(f"{request.place} is an Excel workbook. Save the sheet as CSV.")
    if not any(name.endswith(".npy") for name in archive.namelist()):
        raise InputError(
            f"{request.place} is a zip archive with no .npy member, so it holds no tensors that"
            " bf16 can read. Unpack it, and give one of its files."
        )
    return _read_members(archive, request)
