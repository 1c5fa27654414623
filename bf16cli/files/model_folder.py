"""Reads a model's folder: the checkpoint in it and in each subfolder, or else refuses it."""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from bf16cli.errors import InputError
from bf16cli.files.dequantising import CONFIG_FILES
from bf16cli.files.request import Request
from bf16cli.tensors.tensor import MAX_TENSORS, Source
from bf16cli.text import listed, typed

# Gives what a file holds, and all the files that were opened for it.
ReadFile = Callable[[Path, Request], tuple[Source, list[Path]]]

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
# Any file that may hold weights, whether or not bf16 can read it.
_WEIGHTS_FILE = re.compile(
    r".*\.(safetensors|bin|pt[h2e]?|ckpt|gguf|onnx(.data)?|npz|h5|keras|msgpack|ot|tflite|pb|distcp"
    r"|nemo|pdparams|(safetensors|bin)\.index(\.\w+)?\.json)",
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
_TRAINING_STATE = re.compile(r"(optimizer|scheduler|scaler|rng_state(_\d+)?|training_args)\.\w+")
# Arrays that are seldom weights. They are not read, and convert copies them.
_OTHER_ARRAYS = (".npy", ".pkl", ".pickle")
# The largest models have a few hundred files.
_MAX_FILES = 20_000


def _raise(error: OSError) -> None:
    raise error


def _listing(top: Path) -> Iterator[tuple[Path, list[str]]]:
    """Each folder with its files. Hidden ones, such as .git and a hub's .cache, are no part."""
    count = 0
    for folder, subfolders, files in os.walk(top, onerror=_raise, followlinks=True):
        path = Path(folder)
        if path != top and path.parent.resolve().is_relative_to(path.resolve()):
            raise InputError(f"{path} is a link to a folder that holds it. Name a file.")
        if (count := count + len(files) + 1) > _MAX_FILES:
            raise InputError(f"{top} holds over {_MAX_FILES:,} files, which is the limit.")
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        yield path, sorted(name for name in files if not name.startswith("."))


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


def _is_spare(name: str, entry: Path | None) -> bool:
    """Whether its name shows that it is a copy of the model, or the state of a trainer."""
    if _TRAINING_STATE.fullmatch(name):
        return True
    if entry is None or not _COPY.fullmatch(name) or not _COPY.fullmatch(entry.name):
        return False
    # A loader might take this one in place of the shards, or this shard for one of them.
    return _SHARD.sub("", name) != entry.name.removesuffix(".index.json")


def _one_tensor(request: Request, read_file: ReadFile) -> Source:
    folder, name = Path(request.path), request.name or ""
    while "/" in name and (folder / name.partition("/")[0]).is_dir():
        subfolder, _, name = name.partition("/")
        folder /= subfolder
    if entry := _entry(*next(_listing(folder))):
        place = request.path if name == request.name else str(folder)
        return read_file(entry, replace(request, path=place, name=name))[0]
    raise InputError(
        f"{folder} has no checkpoint directly in it. Name a tensor of a subfolder as"
        f" {typed(request.path + ':SUBFOLDER/NAME')}"
    )


def prefix_of(entry: PurePosixPath) -> str:
    """What goes before the names of a checkpoint's tensors: its subfolder, if it lies in one."""
    return "".join(f"{name}/" for name in entry.parent.parts)


def _joined(parts: dict[PurePosixPath, Source], request: Request) -> Source:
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
    )


def read_folder(request: Request, read_file: ReadFile) -> Source:
    """Each file is read, is refused, is named as passed over, or holds no weights."""
    if request.name is not None:
        return _one_tensor(request, read_file)
    top = Path(request.path)
    parts: dict[PurePosixPath, Source] = {}
    other_files: dict[PurePosixPath, Path] = {}
    opened, spare, stale = set[Path](), list[PurePosixPath](), list[PurePosixPath]()
    for folder, files in _listing(top):
        within = PurePosixPath(*folder.relative_to(top).parts)
        has_own_model = any(not entry.parent.parts for entry in parts)
        if has_own_model and within.parts[0] in _FOLDERS_OF_COPIES:
            spare += [within / name for name in files if _WEIGHTS_FILE.fullmatch(name)]
            stale += [within / name for name in files if not _WEIGHTS_FILE.fullmatch(name)]
            continue
        if entry := _entry(folder, [name for name in files if folder / name not in opened]):
            place = str(folder) if within.parts else request.path
            parts[within / entry.name], paths = read_file(entry, replace(request, path=place))
            opened.update(paths)
        was_quantised = entry and any(t.quantised for t in parts[within / entry.name].tensors)
        for name in (name for name in files if folder / name not in opened):
            if was_quantised and name in CONFIG_FILES and name != "config.json":
                stale.append(within / name)
            elif not _WEIGHTS_FILE.fullmatch(name):
                other_files[within / name] = folder / name
            elif _is_spare(name, entry):
                spare.append(within / name)
            else:
                raise InputError(
                    f"{folder / name} may hold weights that would be left out. Move it, or name"
                    f" one file at a time: {typed(str(entry or folder / name))}"
                )
    if not parts:
        raise InputError(f"{top} is a folder with no checkpoint in it. Name a file.")
    if spare:
        names = listed(list(map(str, spare)))
        request.note(f"did not read what is named as a copy or as a trainer's state: {names}.")
    if arrays := [str(file) for file in other_files if file.suffix.lower() in _OTHER_ARRAYS]:
        request.note(f"did not read {listed(arrays)}.")
    whole = _joined(parts, request)
    left_out = (*whole.left_out, *map(str, (*spare, *stale)))
    return replace(whole, left_out=left_out, other_files=other_files)
