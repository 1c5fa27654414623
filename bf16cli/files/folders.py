"""Writes a checkpoint to a folder: the same shards and subfolders, and the files beside them."""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePosixPath
from typing import BinaryIO

from bf16cli.errors import InputError
from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.files import safetensors
from bf16cli.files.destination import Destination
from bf16cli.files.inputs import Inputs
from bf16cli.files.model_config import updated_config
from bf16cli.files.model_folder import listing, may_hold_weights, prefix_of
from bf16cli.files.outputs import with_progress
from bf16cli.files.quantisation_signs import CONFIG_FILES
from bf16cli.formats.elements import Format
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.text import listed

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# What a loader may take for the folder's checkpoint, or for a part of it.
_LOADED = re.compile(
    r"(diffusion_pytorch_|adapter_)?model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|hf_quant_config\.json"
)

# Each file of the output, by its path within the folder, with what fills it.
_Files = Iterator[tuple[PurePosixPath, Callable[[BinaryIO], object]]]


def names_a_folder(operand: str) -> bool:
    return operand != "-" and (operand.endswith(("/", os.sep)) or os.path.isdir(operand))


def _as_safetensors(name: str) -> str | None:
    """The name under which loaders look for this file's weights in safetensors, if it has one."""
    name = re.sub(r"^pytorch_(model.*)\.bin", r"\1.safetensors", name)
    name = re.sub(r"(model.*)\.bin", r"\1.safetensors", name)
    return name if re.fullmatch(r"[\w.-]+\.safetensors(\.index(\.\w+)?\.json)?", name) else None


def _shard_names(part: Source) -> dict[str, str]:
    """The file of each tensor: its own shard's name, if that suits safetensors."""
    files = sorted(set(part.shards.values()))
    renamed = {file: new for file in files if (new := _as_safetensors(file))}
    if len(set(renamed.values())) < len(files):
        renamed = {
            f: f"model-{n:05}-of-{len(files):05}.safetensors" for n, f in enumerate(files, 1)
        }
    return {name: renamed[file] for name, file in part.shards.items()}


def _write_index(weight_map: dict[str, str], part: Source, file: BinaryIO) -> None:
    size = sum(tensor.count * tensor.element.storage.itemsize for tensor in part.tensors)
    index = {"metadata": {**part.index_metadata, "total_size": size}, "weight_map": weight_map}
    file.write(json.dumps(index, indent=2).encode() + b"\n")


def _write_shard(tensors: list[Tensor], metadata: Mapping[str, str], file: BinaryIO) -> None:
    safetensors.write_tensors(file, tensors, metadata)


def _files_of_checkpoint(entry: PurePosixPath, part: Source) -> _Files:
    """The index comes first, and so takes its name last."""
    # Older loaders refuse safetensors whose metadata does not name its framework.
    metadata = {"format": "pt", **part.metadata} if ".bin" in entry.name else part.metadata
    main = _as_safetensors(entry.name) or (_INDEX if part.shards else _SINGLE)
    weight_map, shards = _shard_names(part), dict[str, list[Tensor]]()
    if weight_map:
        yield entry.with_name(main), partial(_write_index, weight_map, part)
    for tensor in part.tensors:
        shards.setdefault(weight_map.get(tensor.name, main), []).append(tensor)
    for name, tensors in shards.items():
        yield entry.with_name(name), partial(_write_shard, tensors, metadata)


def _parts(source: Source) -> Iterator[tuple[PurePosixPath, Source]]:
    """Each checkpoint of the source, with the source's present tensors under their own names."""
    if not source.parts:
        yield PurePosixPath(_INDEX if source.shards else _SINGLE), source
    by_name = {tensor.name: tensor for tensor in source.tensors}
    for entry, part in source.parts.items():
        prefix = prefix_of(entry)
        tensors = [replace(by_name[prefix + t.name], name=t.name) for t in part.tensors]
        yield entry, replace(part, tensors=tensors)


def _copy(path: Path, file: BinaryIO) -> None:
    with open(path, "rb") as original:
        shutil.copyfileobj(original, file)


def _write_bytes(data: bytes, file: BinaryIO) -> None:
    file.write(data)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@fast_dataclass
class Folder:
    path: Path
    may_replace: bool
    fmt: Format

    def _file(self, name: PurePosixPath) -> Destination:
        return Destination(self.path / name, self.may_replace)

    def _files(self, source: Source) -> _Files:
        was_quantised: dict[PurePosixPath, bool] = {}
        for entry, part in _parts(source):
            was_quantised[entry.parent] = any(tensor.quantised for tensor in part.tensors)
            yield from _files_of_checkpoint(entry, part)
        stored = safetensors.stored_format(self.fmt)
        for name, path in source.other_files.items():
            if name.name == "config.json" and name.parent in was_quantised:
                config = updated_config(path, stored, was_quantised[name.parent])
                yield name, partial(_write_bytes, config)
            else:
                yield name, partial(_copy, path)

    def _refuse_leftovers(self, folder: PurePosixPath, names: set[PurePosixPath]) -> None:
        path = self.path / folder
        found = sorted(file.name for file in path.iterdir() if _LOADED.fullmatch(file.name))
        if stale := [name for name in found if folder / name not in names]:
            raise InputError(
                f"{path} holds {listed(stale, 3)}, which would stay beside the new files and"
                " could be loaded in their place. Remove that, or choose another folder."
            )

    def _refuse_stale_model(self, source: Source, names: set[PurePosixPath]) -> None:
        """A config must be true of the new weights, and a whole model replaces all others."""
        stored = safetensors.stored_format(self.fmt)
        for config in {entry.with_name("config.json") for entry, _ in _parts(source)} - names:
            path = self.path / config
            if path.is_file() and updated_config(path, stored, True) != path.read_bytes():
                raise InputError(
                    f"{path} would stay, but its dtype or quantization_config is not true of the"
                    " new weights. Remove that, or choose another folder."
                )
        if not source.parts or not self.path.is_dir():
            return
        written = {self.path / name for name in names}
        staying = (folder / name for folder, files in listing(self.path) for name in files)
        if stale := [
            str(path) for path in staying if path not in written and may_hold_weights(path)
        ]:
            raise InputError(
                f"{listed(stale, 3)} would stay among the new files, and mix other weights into"
                " the model. Remove that, or choose another folder."
            )

    def check(self, source: Source, inputs: Inputs) -> None:
        """Refuses, before any work is done, a folder that must not or cannot be written."""
        for path in source.other_files.values():
            if not path.is_file():
                raise InputError(f"Cannot copy {path}: it is a broken link, a pipe or a device.")
        names = {name for name, _ in self._files(source)}
        if not self.path.parent.is_dir():
            raise InputError(f"Cannot write {self.path}: there is no folder {self.path.parent}.")
        read = [*inputs.paths, *source.other_files.values()]
        homes = {path.parent for path in read}
        for folder in sorted({parent for name in names for parent in name.parents}):
            path = self.path / folder
            if not os.path.lexists(path):
                continue
            if not path.is_dir():
                raise InputError(f"Cannot write into {path}: it is not a folder.")
            if any(map(path.samefile, homes)):
                raise InputError(
                    f"{path} holds the input, which is never overwritten. Choose another folder."
                )
            self._refuse_leftovers(folder, names)
        self._refuse_stale_model(source, names)
        for name in sorted(names):
            if os.path.lexists(self.path / name):
                self._file(name).check(read)
        configs = (home / name for home in homes for name in CONFIG_FILES)
        if not source.parts and any(config.is_file() for config in configs):
            inputs.options.reporter.note(
                "the input is one file, so the config and the tokenizer beside it are not carried"
                " over. For a model that loads, convert its folder."
            )

    def write(self, source: Source, inputs: Inputs) -> None:
        """No file takes its name until all are complete."""
        reporter = inputs.options.reporter
        source = with_progress(safetensors.widened(source, reporter), str(self.path), reporter)
        with ExitStack() as stack:
            # The stack gives the files their names in the reverse of this order.
            for name, fill in self._files(source):
                for folder in (self.path / parent for parent in reversed(name.parents)):
                    if not folder.is_dir():
                        folder.mkdir()
                        stack.callback(_remove_if_empty, folder)
                destination = self._file(name)
                with destination.filling(stack.enter_context(destination.staged())) as file:
                    fill(file)
            inputs.confirm_unchanged()
