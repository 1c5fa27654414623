"""A GGUF file against the checkpoint that it was converted from."""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import cast, finding_ids, normal

import bf16cli

gguf = pytest.importorskip("gguf")
# The original's names, with llama.cpp's and a shape. There are 4 heads of queries, and 2 of keys.
LAYERS = {
    "model.embed_tokens.weight": ("token_embd.weight", (40, 64)),
    "model.layers.0.input_layernorm.weight": ("blk.0.attn_norm.weight", 64),
    "model.layers.0.self_attn.q_proj.weight": ("blk.0.attn_q.weight", (64, 64)),
    "model.layers.0.self_attn.k_proj.weight": ("blk.0.attn_k.weight", (32, 64)),
    "model.layers.0.self_attn.k_proj.bias": ("blk.0.attn_k.bias", 32),
    "model.layers.0.self_attn.v_proj.weight": ("blk.0.attn_v.weight", (32, 64)),
}
ORIGINAL = {name: cast(normal(LAYERS[name][1], seed)) for seed, name in enumerate(LAYERS)}
EPSILON = "attention.layer_norm_rms_epsilon"
SETTINGS = {"attention.head_count": 4, "attention.head_count_kv": 2, EPSILON: 1e-5}
SETTINGS |= {"block_count": 1, "embedding_length": 64}
LINEAR = {"rope_scaling": {"type": "linear", "factor": 2}}
QUERIES = "model.layers.0.self_attn.q_proj.weight"


def converted(
    architecture="llama", kind="Q8_0", interleaves=True, path="m.gguf", extra=(), **settings
):
    writer = gguf.GGUFWriter(path, architecture)
    adders = {float: writer.add_float32, int: writer.add_uint32, str: writer.add_string}
    adders[list] = writer.add_array
    for key, value in (SETTINGS | settings).items():
        if value is not None:
            adders[type(value)](f"{architecture}.{key}", value)
    for name, values in ORIGINAL.items():
        if interleaves and ("q_proj" in name or "k_proj" in name):
            values = (
                values.reshape(-1, 2, 8, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
            )
        form = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(LAYERS[name][0], gguf.quantize(values, form), raw_dtype=form)
    for name, values in {"rope_freqs.weight": np.ones(8), **dict(extra)}.items():
        writer.add_tensor(name, values.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("kind", "verdict"), [("BF16", "exact"), ("Q4_0", "close"), ("Q5_1", "close")]
)
@pytest.mark.parametrize(("architecture", "interleaves"), [("llama", True), ("qwen2", False)])
def test_it_pairs_by_the_originals_names_and_rows(bf16, kind, verdict, architecture, interleaves):
    report = bf16cli.compare(converted(architecture, kind, interleaves), ORIGINAL)
    assert (report.verdict, {row.name for row in report.tensors}) == (verdict, set(ORIGINAL))
    report = bf16cli.compare(converted(architecture, kind, not interleaves), ORIGINAL)
    failing = {row.name for row in report.tensors if row.verdict == "fail"}
    assert failing == {name for name in ORIGINAL if "q_proj" in name or "k_proj" in name}


def test_either_side_may_be_gguf_or_its_folder(bf16):
    Path("folder").mkdir()
    wide = converted(kind="BF16", path="folder/wide.gguf")
    assert bf16cli.compare(ORIGINAL, wide).verdict == "exact"
    assert bf16cli.compare("folder", ORIGINAL).verdict == "exact"
    assert bf16cli.compare(converted(), wide).verdict == "close"


def test_one_tensor_can_be_named_as_in_the_original(bf16, monkeypatch):
    monkeypatch.setattr("bf16cli.tensors.tensor.LONG_CHUNK", 100)
    wide = converted(kind="BF16")
    np.testing.assert_array_equal(bf16cli.cast(f"{wide}:{QUERIES}"), ORIGINAL[QUERIES])
    assert "blk.0.attn_q.weight" in bf16.error(f"scan {wide}:blk.0.attn_q.weigh")


def test_metas_own_names_are_interleaved_already(bf16):
    theirs = {
        "layers.0.attention.wq.weight": bf16cli.cast(converted() + ":blk.0.attn_q.weight", "f32")
    }
    assert bf16cli.compare("m.gguf", theirs).tensors[0].verdict == "exact"


def test_a_tensor_that_the_file_lacks_fails(bf16):
    report = bf16cli.compare(converted(), ORIGINAL | {"lm_head.weight": normal((40, 64))})
    assert (report.verdict, report.only_in_reference) == ("fail", ["lm_head.weight"])


@pytest.mark.parametrize(
    ("architecture", "settings", "named"),
    [
        ("gemma2", {}, "gemma2"),
        ("llama", {"expert_count": 8}, "experts"),
        ("llama", {"attention.head_count": None}, "heads"),
        ("llama", {"attention.head_count_kv": 3}, "3 heads"),
    ],
)
def test_a_conversion_that_is_not_known_is_refused(bf16, architecture, settings, named):
    save_file(ORIGINAL, "original.safetensors")
    assert named in bf16.error(
        "compare", converted(architecture, **settings), "original.safetensors"
    )


CONFIG = {"model_type": "llama", "num_attention_heads": 4, "num_key_value_heads": 2}
CONFIG |= {"hidden_size": 64, "num_hidden_layers": 1, "rms_norm_eps": 1e-5, "rope_theta": 1e4}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 256}
# By hand, from the wavelengths 6.3, 19.9, 62.8, 198.7, 628 and so on.
LLAMA3_TABLE = np.array([1, 1, 1, 4.781834, 8, 8, 8, 8])


def with_config(**changes):
    Path("original").mkdir(exist_ok=True)
    save_file(ORIGINAL, "original/model.safetensors")
    Path("original/config.json").write_text(json.dumps(CONFIG | changes))
    return "original"


@pytest.mark.parametrize("kind", ["Q8_0", "BF16"])
@pytest.mark.parametrize(
    ("settings", "changes", "differs"),
    [
        ({}, {"hidden_act": "silu", "head_dim": 16}, False),
        ({}, {"hidden_act": "gelu"}, True),
        ({EPSILON: None}, {}, True),
        ({EPSILON: None}, {"rms_norm_eps": None}, True),
        ({"block_count": None}, {}, True),
        ({"attention.key_length": 16, "attention.value_length": 16}, {}, False),
        ({"attention.key_length": 8}, {}, True),
        ({"attention.value_length": 8}, {}, True),
        ({}, {"head_dim": 32}, True),
        ({}, {"partial_rotary_factor": 0.5}, True),
        ({"rope.scale_linear": 2.0}, {}, True),
        ({"rope.scale_linear": 2.0}, LINEAR, False),
        ({"rope.scale_linear": 4.0}, LINEAR, True),
        ({"rope.scaling.factor": 2.0, "rope.scale_linear": 4.0}, LINEAR, False),
        ({"rope.scaling.factor": 2.0, "rope.scaling.type": "none"}, LINEAR, True),
        ({}, {"model_type": "mistral"}, False),
        ({"extra": {"rope_freqs.weight": LLAMA3_TABLE}}, {"rope_scaling": LLAMA3}, False),
        ({}, {"model_type": "qwen2"}, True),
        ({}, {"num_attention_heads": 8}, True),
        ({"block_count": 2}, {}, True),
        ({EPSILON: 1e-6}, {}, True),
        ({"rope.freq_base": 1e5}, {}, True),
        ({}, {"rope_parameters": {"rope_theta": 1e5}}, True),
        ({}, LINEAR, True),
        ({}, {"rope_scaling": LLAMA3}, True),
        ({"extra": {"rope_freqs.weight": LLAMA3_TABLE}}, {}, True),
    ],
)
def test_its_settings_must_be_the_configs(bf16, kind, settings, changes, differs):
    got, original = converted(kind=kind, **settings), with_config(**changes)
    for options in ({}, {"max_error": 1}):
        report = bf16cli.compare(got, original, **options).to_dict()
        assert (
            (report["verdict"] == "fail") == ("settings-differ" in finding_ids(report)) == differs
        )


LONG = {"rope_type": "longrope", "original_max_position_embeddings": 256}
LONG_CONFIG = {"max_position_embeddings": 4096, "rope_scaling": LONG}
# By hand: the root of 1 + log(16) / log(256).
LONG_FILE = {"rope.scaling.attn_factor": 1.5**0.5}
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "context_length": 256}
YARN_CONFIG = {"rope_scaling": LONG | {"rope_type": "yarn", "factor": 4}}


@pytest.mark.parametrize(
    ("architecture", "settings", "changes", "differs"),
    [
        ("qwen3", {"attention.key_length": 128, "attention.value_length": 128}, {}, False),
        ("qwen3", {}, {}, True),
        ("smollm3", {}, {"no_rope_layers": [1]}, False),
        ("smollm3", {}, {"no_rope_layer_interval": 1}, True),
        ("smollm3", {"attention.rope_pattern": [False]}, {"no_rope_layers": [0]}, False),
        ("smollm3", {"attention.rope_pattern": [False]}, {}, True),
        ("llama", LONG_FILE, LONG_CONFIG, False),
        ("llama", {}, LONG_CONFIG, True),
        ("llama", LONG_FILE, LONG_CONFIG | {"rope_scaling": LONG | {"attention_factor": 2}}, True),
        ("llama", YARN, YARN_CONFIG, False),
        ("llama", YARN | {"rope.scaling.original_context_length": 64}, YARN_CONFIG, True),
    ],
)
def test_the_settings_of_single_architectures(bf16, architecture, settings, changes, differs):
    got = converted(architecture, **settings)
    report = bf16cli.compare(got, with_config(model_type=architecture, **changes))
    assert ("settings-differ" in finding_ids(report.to_dict())) == differs


def test_a_note_names_the_settings_that_are_not_checked(bf16):
    original = with_config(sliding_window=8, rope_scaling={"beta_fast": 8})
    assert "beta_fast, sliding_window" in " ".join(bf16cli.compare(converted(), original).notes)


def test_a_table_of_nan_fails_without_a_config(bf16):
    got = converted(extra={"rope_freqs.weight": np.full(8, np.nan)})
    assert bf16cli.compare(got, ORIGINAL).verdict == "fail"


@pytest.mark.parametrize("kind", ["Q8_0", "BF16"])
def test_a_head_of_its_own_must_be_the_tied_embedding(bf16, kind):
    tied = ORIGINAL["model.embed_tokens.weight"]
    for head in (tied, normal(tied.shape, 9), tied * np.nan, tied[:-1]):
        report = bf16cli.compare(converted(kind=kind, extra={"output.weight": head}), with_config())
        assert (report.verdict != "fail", report.only_in_got) == (head is tied, [])


def test_a_tied_head_that_the_original_stores_may_be_left_out(bf16):
    head = {"lm_head.weight": ORIGINAL["model.embed_tokens.weight"]}
    assert bf16cli.compare(converted(), ORIGINAL | head).verdict == "close"


@pytest.mark.parametrize(("value", "verdict"), [(1, "usual"), (np.nan, "fail"), (np.inf, "fail")])
def test_a_tensor_that_the_original_lacks_must_be_finite(bf16, value, verdict):
    got = converted(extra={"other": np.full(4, value)})
    assert bf16cli.compare(got, ORIGINAL).verdict == verdict
