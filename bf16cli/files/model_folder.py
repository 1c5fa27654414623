"""Reads a model's folder: the checkpoint in it and in each subfolder, or else refuses it."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from bf16cli.errors import InputError
from bf16cli.files.copies import begins_as_weights, is_copy, is_placeholder
from bf16cli.files.quantisation_signs import CONFIG_FILES
from bf16cli.files.request import ReadRequest
from bf16cli.tensors.tensor import MAX_TENSORS, Source
from bf16cli.text import listed, typed

# Gives what a file holds, and all the files that were opened for it.
ReadFile = Callable[[Path, ReadRequest], tuple[Source, list[Path]]]

# The kinds of file that can stand for a folder, in order of preference.
_ENTRIES = (
    r".*\.safetensors\.index(\.\w+)?\.json",
    r".*\.safetensors",
    r".*\.bin\.index(\.\w+)?\.json",
    r".*model(\.\w+)?\.bin",
    r".*\.gguf",
    r".*\.onnx",
    r".*\.(pth?|npz)",
)
# The name of a file that may hold weights, whether or not bf16 can read it.
_WEIGHTS_FILE = re.compile(
    r".*\.(safetensors|bin|pt[h2e]?|ckpt|gguf|onnx(.data)?|npz|h5|keras|msgpack|ot|tflite|pb|distcp"
    r"|nemo|pdparams|npy|pkl|pickle|(safetensors|bin)\.index(\.\w+)?\.json)",
    re.I,
)
_SHARD = re.compile(r"-\d+-of-\d+(?=\.)")
# The names under which transformers, diffusers and peft save a model.
_USUAL_NAME = re.compile(
    r"((diffusion_)?pytorch_|adapter_)?model\.(safetensors|bin)(\.index\.json)?"
)
# Beside a model's checkpoint, a hub keeps the same model for other frameworks and in other types.
_COPY = re.compile(
    r"((diffusion_|open_clip_)?(pytorch_|tf_|flax_|rust_)?model|consolidated)"
    r"(\.(fp16|bf16|fp32|non_ema|ema))?(-\d+-of-\d+)?(\.(fp16|bf16|fp32|\d+))?"
    r"\.(safetensors|bin|pth|h5|msgpack|ot|onnx(.data)?|tflite)(\.index(\.\w+)?\.json)?"
)
_FOLDERS_OF_COPIES = {"onnx", "openvino", "coreml", "metal", "original"}
_EXPORTS = {".h5", ".msgpack", ".ot", ".onnx", ".onnx_data", ".tflite"}
_TRAINING_STATE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args|random_states_\d+)\.(pth?|bin|pkl)"
)
# The largest models have a few hundred files.
_MAX_FILES = 20_000


def _raise(error: OSError) -> None:
    raise error


def may_hold_weights(path: Path) -> bool:
    return bool(_WEIGHTS_FILE.fullmatch(path.name)) or begins_as_weights(path)


def listing(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files. What is hidden, such as .git, is left out, but for weights."""
    count = 0
    for folder, subfolders, files in os.walk(top, onerror=_raise, followlinks=True):
        path = Path(folder)
        if path != top and path.parent.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{path} is a link to a folder that holds it. Name a file.")
        if (count := count + len(files) + 1) > _MAX_FILES:
            raise InputError(f"{top} holds over {_MAX_FILES:,} files, which is the limit.")
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield path, sorted(n for n in files if not n.startswith(".") or begins_as_weights(path / n))


def _entry(folder: Path, files: list[str]) -> Path | None:
    """The file that stands for the checkpoint directly in a folder, if there is one."""
    files = [name for name in files if not _TRAINING_STATE.fullmatch(name)]
    files = list(filter(_USUAL_NAME.fullmatch, files)) or files
    for kind in _ENTRIES:
        found = [name for name in files if re.fullmatch(kind, name, re.I)]
        if not found:
            continue
        example = typed(str(folder / found[0]))
        if any(map(_SHARD.search, found)):
            raise InputError(
                f"{folder} has shards but no index, so a missing shard would go unnoticed."
                f" Add the .index.json, or name one file: {example}"
            )
        if len(found) > 1:
            raise InputError(f"{folder} holds {listed(found)}. Name one: {example}")
        return folder / found[0]
    return None


def _is_named_as_a_copy(name: str, entry: Path) -> bool:
    if not _COPY.fullmatch(name) or not _COPY.fullmatch(entry.name):
        return False
    # A loader might take this one in place of the shards, or this shard for one of them.
    return _SHARD.sub("", name) != entry.name.removesuffix(".index.json")


def _one_tensor(request: ReadRequest, read_file: ReadFile) -> Source:
    folder, name = Path(request.path), request.name or ""
    while "/" in name and (folder / name.partition("/")[0]).is_dir():
        subfolder, _, name = name.partition("/")
        folder /= subfolder
    if entry := _entry(*next(listing(folder))):
        place = request.path if name == request.name else str(folder)
        return read_file(entry, replace(request, path=place, name=name))[0]
    raise InputError(
        f"{folder} has no checkpoint directly in it. Name a tensor of a subfolder as"
        f" {typed(request.path + ':SUBFOLDER/NAME')}"
    )


def prefix_of(entry: PurePosixPath) -> str:
    """What goes before the names of a checkpoint's tensors: its subfolder, if it lies in one."""
    return "".join(f"{name}/" for name in entry.parent.parts)


def _joined(parts: dict[PurePosixPath, Source], request: ReadRequest) -> Source:
    tensors = [
        replace(t, name=prefix + t.name, label=f"{request.path}:{prefix}{t.name}") if prefix else t
        for prefix, part in zip(map(prefix_of, parts), parts.values(), strict=True)
        for t in part.tensors
    ]
    if len(tensors) > MAX_TENSORS:
        raise InputError(f"{request.path} has over {MAX_TENSORS:,} tensors, which is the limit.")
    if len({tensor.name for tensor in tensors}) < len(tensors):
        raise InputError(f"{request.path} has a tensor whose name is that of one in a subfolder.")
    return Source(
        tensors,
        is_checkpoint=True,
        metadata={key: text for part in parts.values() for key, text in part.metadata.items()},
        left_out=tuple(prefix_of(e) + name for e, part in parts.items() for name in part.left_out),
        parts=parts,
        gguf_settings=next(iter(parts.values())).gguf_settings if len(parts) == 1 else None,
    )


def _left_out(path: Path, entry: Path | None, why: str = "") -> InputError:
    return InputError(
        f"{path} may hold weights that would be left out{why}. Move it, or name"
        f" one file at a time: {typed(str(entry or path))}"
    )


def _confirm_copies(
    copies: dict[Path, tuple[Path, Source]], request: ReadRequest, read_file: ReadFile
) -> None:
    """Each file comes with the checkpoint of which its name makes it a copy."""
    confirmed = set[Path]()
    # An index confirms its shards.
    for path in sorted(copies, key=lambda path: path.suffix != ".json"):
        entry, model = copies[path]
        if path in confirmed or is_placeholder(path):
            continue
        try:
            copy, opened = read_file(path, replace(request, path=str(path)))
        except InputError:
            raise _left_out(path, entry, ", and cannot be read to see if it is a copy") from None
        if not is_copy(copy, model):
            raise _left_out(path, entry, f": its tensors are not those of {entry.name}")
        confirmed.update(opened)


def read_folder(request: ReadRequest, read_file: ReadFile) -> Source:
    """Each file is read, is refused, is named as passed over, or holds no weights."""
    if request.name is not None:
        return _one_tensor(request, read_file)
    top = Path(request.path)
    parts: dict[PurePosixPath, Source] = {}
    other_files: dict[PurePosixPath, Path] = {}
    opened, states, stale = set[Path](), list[PurePosixPath](), list[PurePosixPath]()
    copies: dict[Path, tuple[Path, Source]] = {}
    for folder, files in listing(top):
        within = PurePosixPath(*folder.relative_to(top).parts)
        own = next((entry for entry in parts if not entry.parent.parts), None)
        if own and within.parts[0] in _FOLDERS_OF_COPIES:
            weights = [name for name in files if may_hold_weights(folder / name)]
            copies |= {folder / name: (top / own, parts[own]) for name in weights}
            stale += [within / name for name in files if folder / name not in copies]
            continue
        if entry := _entry(folder, [name for name in files if folder / name not in opened]):
            place = str(folder) if within.parts else request.path
            parts[within / entry.name], paths = read_file(entry, replace(request, path=place))
            opened.update(paths)
        was_quantised = entry and any(t.quantised for t in parts[within / entry.name].tensors)
        for name in (name for name in files if folder / name not in opened):
            if was_quantised and name in CONFIG_FILES and name != "config.json":
                stale.append(within / name)
            elif not may_hold_weights(folder / name):
                other_files[within / name] = folder / name
            elif _TRAINING_STATE.fullmatch(name):
                states.append(within / name)
            elif entry and _is_named_as_a_copy(name, entry):
                copies[folder / name] = entry, parts[within / entry.name]
            else:
                raise _left_out(folder / name, entry)
    if not parts:
        raise InputError(f"{top} is a folder with no checkpoint in it. Name a file.")
    # A scan passes no verdict, so there a name is enough.
    if request.options.is_compared:
        _confirm_copies(copies, request, read_file)
    elif request.options.is_converted:
        # The converted model loads without an export for another runtime, whatever that holds.
        own_kind = {
            path: copy
            for path, copy in copies.items()
            if path.suffix not in _EXPORTS
            and (path.parent == copy[0].parent or path.suffix not in (".bin", ".pth"))
        }
        _confirm_copies(own_kind, request, read_file)
    if spare := [*(PurePosixPath(*path.relative_to(top).parts) for path in copies), *states]:
        names = listed(list(map(str, spare)))
        request.note(f"left out what is named as a copy or as a trainer's state: {names}.")
    whole = _joined(parts, request)
    left_out = (*whole.left_out, *map(str, (*spare, *stale)))
    return replace(whole, left_out=left_out, other_files=other_files)
