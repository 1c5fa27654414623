"""A checkpoint in several files, with the JSON index that maps tensors to shards."""

import json
from dataclasses import replace

from bf16cli.errors import InputError
from bf16cli.files import readers
from bf16cli.files.disk import DiskFile, path_beside
from bf16cli.files.request import ReadRequest
from bf16cli.tensors.storage import Blob
from bf16cli.tensors.tensor import MAX_TENSORS, Source, Tensor


def _own_metadata(index: Blob) -> dict[str, object]:
    try:
        entries = json.loads(index.bytes_at(0, index.size))["metadata"]
    except (ValueError, LookupError, TypeError):
        return {}
    return entries if isinstance(entries, dict) else {}


def read_index(weight_map: object, blob: Blob, request: ReadRequest) -> Source:
    if not isinstance(blob, DiskFile):
        raise InputError("A checkpoint's index must be a file, so that its shards can be found.")
    index = blob.path
    if not isinstance(weight_map, dict) or not all(isinstance(v, str) for v in weight_map.values()):
        raise InputError(f"{index} is damaged: weight_map must map tensor names to file names.")
    if len(weight_map) > MAX_TENSORS:
        raise InputError(f"{index} lists over {MAX_TENSORS:,} tensors, which is the limit.")
    paths = {
        shard: path_beside(index, shard, "shard") for shard in dict.fromkeys(weight_map.values())
    }
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for shard, path in paths.items():
        of_shard = ReadRequest(str(path), request.options, open_file=request.open_file)
        source = readers.read(request.open_file(path), of_shard, fallback="safetensors")
        metadata |= source.metadata
        for tensor in source.tensors:
            if weight_map.get(tensor.name) != shard:
                raise InputError(f"{path} holds {tensor.name}, which the index does not put there.")
            tensors[tensor.name] = replace(tensor, label=f"{request.path}:{tensor.name}")
    for name, shard in weight_map.items():
        if name not in tensors:
            raise InputError(f"{paths[shard]} lacks {name}, which the index puts there.")
    ordered = [tensors[name] for name in weight_map]
    return Source(
        ordered,
        is_checkpoint=True,
        metadata=metadata,
        shards=weight_map,
        index_metadata=_own_metadata(blob),
    )
