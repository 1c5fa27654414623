"""Single layers that the real libraries quantised, and integer checkpoints made from a seed."""

import json
from pathlib import Path

import numpy as np
import safetensors
from safetensors.numpy import save_file
from support import ALL_DTYPES, FORMATS

RECORDED = np.load(FORMATS / "integer_layers.npz")
CASES = json.loads(RECORDED["cases"].item())
_TYPES = {"F32": "f4", "F16": "f2", "I64": "i8", "I32": "i4", "U32": "u4", "I8": "i1", "U8": "u1"}
_TYPES |= {"BF16": ALL_DTYPES["bf16"], "F8_E4M3": ALL_DTYPES["e4m3"]}


def recorded(case):
    """Its stored tensors and its config, both free to change."""
    entries = safetensors.deserialize(RECORDED[f"{case}.file"].tobytes())
    arrays = {
        name: np.frombuffer(entry["data"], _TYPES[entry["dtype"]]).reshape(entry["shape"]).copy()
        for name, entry in entries
    }
    return arrays, json.loads(json.dumps(CASES[case]["config"]))


def original(case):
    return RECORDED[f"original.{CASES[case]['original']}"]


def saved(arrays, config, folder="m"):
    Path(folder).mkdir(exist_ok=True)
    plain = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    save_file(plain, f"{folder}/model.safetensors")
    Path(folder, "config.json").write_text(json.dumps(config))
    return str(folder)


def in_words(codes, width, order=None):
    """Along the last axis."""
    fields = codes.astype(np.uint32).reshape(*codes.shape[:-1], -1, 32 // width)
    fields = fields[..., order] if order else fields
    return (fields << np.arange(0, 32, width, dtype=np.uint32)).sum(-1, np.uint32).view(np.int32)


def rounded(weight, width=4, size=32):
    """Codes, scales and zero points. No zero point is 0."""
    groups, top = weight.reshape(len(weight), -1, size), 2**width - 1
    scales = (np.ptp(groups, axis=2) / top).astype(np.float32)
    zeros = np.rint(-groups.min(axis=2) / scales).clip(1, top)
    codes = (np.rint(groups / scales[..., None]) + zeros[..., None]).clip(0, top)
    return codes.reshape(weight.shape), scales, zeros


def as_gptq(weight, width=4, size=32, order=None, module="l"):
    """`order` lists the columns group by group."""
    order = np.arange(weight.shape[1]) if order is None else order
    codes, scales, zeros = rounded(weight[:, order], width, size)
    arrays = {
        "qweight": in_words(codes[:, order.argsort()], width).T,
        "qzeros": in_words(zeros.T - 1, width),
        "scales": scales.T,
        "g_idx": (order.argsort() // size).astype(np.int32),
    }
    config = {"quant_method": "gptq", "bits": width, "group_size": size, "sym": False}
    return {f"{module}.{k}": v for k, v in arrays.items()}, {"quantization_config": config}


def as_awq(weight, size=32, module="l"):
    (codes, scales, zeros), order = rounded(weight, 4, size), [0, 2, 4, 6, 1, 3, 5, 7]
    packed = {"qweight": in_words(codes.T, 4, order), "qzeros": in_words(zeros.T, 4, order)}
    config = {"quant_method": "awq", "bits": 4, "group_size": size}
    arrays = {f"{module}.{k}": v for k, v in (packed | {"scales": scales.T}).items()}
    return arrays, {"quantization_config": config}


def dequantised(weight, width=4, size=32):
    codes, scales, zeros = rounded(weight, width, size)
    return ((codes - zeros.repeat(size, 1)) * scales.repeat(size, 1)).astype(np.float32)
