"""Writes a checkpoint to a folder, as shards with their index."""

import json
import os
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from bf16cli.errors import InputError
from bf16cli.files.destination import Destination
from bf16cli.files.inputs import Inputs
from bf16cli.files.outputs import with_progress
from bf16cli.frozen import frozen
from bf16cli.tensors.tensor import Source, Tensor
from bf16cli.text import listed

_INDEX = "model.safetensors.index.json"
# What a loader may take for the folder's checkpoint, or for a part of it.
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors")


def names_a_folder(operand: str) -> bool:
    return operand != "-" and (operand.endswith(("/", os.sep)) or os.path.isdir(operand))


def _shard_names(source: Source) -> dict[str, str]:
    """The file of each tensor: its own shard's name, if that suits safetensors."""
    given = {t.name: source.shards.get(t.name, "model.safetensors") for t in source.tensors}
    files = sorted(set(given.values()))
    if all(re.fullmatch(r"[\w.-]+\.safetensors", file) for file in files):
        return given
    renamed = {f: f"model-{n:05}-of-{len(files):05}.safetensors" for n, f in enumerate(files, 1)}
    return {name: renamed[file] for name, file in given.items()}


@frozen
class Folder:
    path: Path
    may_replace: bool

    def _file(self, name: str) -> Destination:
        return Destination(self.path / name, self.may_replace)

    def check(self, source: Source, inputs: Inputs) -> None:
        if not self.path.is_dir():
            if os.path.lexists(self.path):
                raise InputError(f"Cannot write shards to {self.path}: it is not a folder.")
            return Destination(self.path, False).check(())
        if any(self.path.samefile(path.parent) for path in inputs.paths):
            raise InputError(
                f"{self.path} holds the input, which is never overwritten. Choose another folder."
            )
        names = {_INDEX, *_shard_names(source).values()}
        found = sorted(file.name for file in self.path.iterdir() if _WEIGHTS.fullmatch(file.name))
        if stale := [name for name in found if name not in names]:
            raise InputError(
                f"{self.path} holds {listed(stale, 3)}, which would stay beside the new files and"
                " could be loaded in their place. Remove that, or choose another folder."
            )
        for name in sorted(names):
            self._file(name).check(inputs.paths)

    def write(self, source: Source, inputs: Inputs) -> None:
        """No file takes its name until all are complete, and the index comes last."""
        from bf16cli.files import safetensors

        host = inputs.options.host
        source = with_progress(safetensors.widened(source, host), str(self.path), host)
        weight_map, shards = _shard_names(source), dict[str, list[Tensor]]()
        for tensor in source.tensors:
            shards.setdefault(weight_map[tensor.name], []).append(tensor)
        size = sum(tensor.count * tensor.element.storage.itemsize for tensor in source.tensors)
        index = {"metadata": {"total_size": size}, "weight_map": weight_map}
        with ExitStack() as stack:
            if not self.path.is_dir():
                self.path.mkdir()
                stack.callback(self._remove_if_empty)
            # The stack gives the files their names in the reverse of this order.
            for name in (_INDEX, *shards):
                destination = self._file(name)
                with destination.filling(stack.enter_context(destination.staged())) as file:
                    if name == _INDEX:
                        file.write(json.dumps(index, indent=2).encode() + b"\n")
                    else:
                        safetensors.write_tensors(file, shards[name], source.metadata)
            inputs.confirm_unchanged()

    def _remove_if_empty(self) -> None:
        with suppress(OSError):
            self.path.rmdir()
