"""Quantises and smooths weights with ml_dtypes alone, for the tests of `compare`."""

import numpy as np
from support import ALL_DTYPES, cast, normal

# The element, and the rows and columns of a block.
SCHEMES = {
    "fp8_row": ("e4m3", 1, None),
    "fp8_block": ("e4m3", 128, 128),
    "e5m2": ("e5m2", 1, None),
    "mxfp8": ("e4m3", 1, 32),
    "mxfp4": ("e2m1", 1, 32),
}
LARGEST = {"e4m3": 448, "e5m2": 57344, "e2m1": 6}


def scales_of(weight, scheme):
    element, rows, columns = SCHEMES[scheme]
    columns = columns or weight.shape[1]
    blocks = np.abs(weight).reshape(len(weight) // rows, rows, -1, columns)
    scales = blocks.max(axis=(1, 3)).clip(1e-30) / np.float32(LARGEST[element])
    scales = np.exp2(np.ceil(np.log2(scales))) if scheme.startswith("mx") else scales
    return scales, scales.repeat(rows, 0).repeat(columns, 1)


def quantised(weight, scheme, name="l.weight", scaled_like=None):
    scales, spread = scales_of(weight if scaled_like is None else scaled_like, scheme)
    element = SCHEMES[scheme][0]
    stored = (weight / spread).clip(-LARGEST[element], LARGEST[element]).astype(ALL_DTYPES[element])
    if scheme.startswith("mx"):
        scales = (np.log2(scales) + 127).astype(np.uint8)
    if element != "e2m1":
        return {name: stored, f"{name}_scale": scales}
    codes = stored.view(np.uint8)
    return {f"{name}_packed": codes[:, ::2] | codes[:, 1::2] << 4, f"{name}_scale": scales}


Q, K, V, OUT = (f"self_attn.{letter}_proj" for letter in "qkvo")
GATE, UP, DOWN = (f"mlp.{word}_proj" for word in ("gate", "up", "down"))
FIRST, SECOND = "input_layernorm", "post_attention_layernorm"
SHAPES = {Q: (128, 128), K: (64, 128), V: (64, 128), OUT: (128, 128)}
SHAPES |= {GATE: (256, 128), UP: (256, 128), DOWN: (128, 256), FIRST: 128, SECOND: 128}
LINKS = [(FIRST, [Q, K, V]), (V, [OUT]), (SECOND, [GATE, UP]), (UP, [DOWN])]


def smoothed(links, scheme, spread=0.7, offset=0, spoil=None, head=32):
    """A block of a Llama with grouped heads, quantised after its scales were moved."""
    original = {}
    for seed, (name, shape) in enumerate(SHAPES.items()):
        values = normal(shape, seed, 0.1)
        original[f"{name}.weight"] = cast(values + (1 - offset) * (values.ndim == 1))
    original |= {f"{V}.bias": cast(normal(64, 20)), f"{FIRST}.bias": cast(normal(128, 21))}
    original[f"{SECOND}.weight"][5] = -offset
    moved = {name: values.copy() for name, values in original.items()}
    for seed, (source, readers) in enumerate(links):
        length = np.ravel(SHAPES[source or readers[0]])[0 if source else 1]
        factors = np.exp(normal(length, 30 + seed, spread))
        if source:
            weight, shift = moved[f"{source}.weight"], offset * (source in (FIRST, SECOND))
            moved[f"{source}.weight"] = ((weight.T + shift) / factors).T - shift
        if f"{source}.bias" in moved:
            moved[f"{source}.bias"] = moved[f"{source}.bias"] / factors
        factors = factors.reshape(-1, head).repeat(2, axis=0).ravel() if source == V else factors
        for reader in readers:
            moved[f"{reader}.weight"] = moved[f"{reader}.weight"] * factors
    if spoil:
        moved[spoil[0]][spoil[1]] *= spoil[2]
    got = {}
    for name, values in moved.items():
        got |= quantised(cast(values), scheme, name) if values.ndim > 1 else {name: cast(values)}
    return [{f"layers.0.{name}": x for name, x in side.items()} for side in (got, original)]
