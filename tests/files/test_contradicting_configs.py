"""A library goes by the config, so tensors that contradict it are refused."""

import numpy as np
import pytest
from integer_layers import as_awq, as_gptq, recorded, saved
from support import normal

import bf16cli

WEIGHT = normal((64, 64), scale=0.02)
FIRST, SECOND = "model.layers.0.up", "model.layers.1.up"


def is_refused(arrays, config):
    try:
        bf16cli.convert(saved(arrays, config), "out.safetensors", dtype="f32", force=True)
    except bf16cli.InputError:
        return True
    return False


def layer(library):
    if library in ("gptq", "awq"):
        return (as_gptq if library == "gptq" else as_awq)(WEIGHT, module=FIRST)
    arrays, config = recorded(library)
    for group in config.get("quantization_config", {}).get("config_groups", {}).values():
        group["targets"] = ["Linear"]
    return {FIRST + name[1:]: array for name, array in arrays.items()}, config


@pytest.mark.parametrize(
    ("library", "settings", "wide", "refused"),
    [
        ("ct_4", {"ignore": ["lm_head"]}, "lm_head", False),
        ("ct_4", {"ignore": []}, "lm_head", True),
        ("ct_4", {"ignore": []}, "model.embed_tokens", False),
        ("ct_4", {"ignore": [FIRST]}, None, True),
        ("ct_4", {"ignore": ["re:.*up$"]}, None, True),
        ("ct_4", {"ignore": ["re:("]}, None, True),
        ("ct_4", {"ignore": []}, SECOND, True),
        ("ct_4", {"ignore": ["model.language_model.layers.1.up"]}, SECOND, False),
        ("gptq", {}, "lm_head", False),
        ("gptq", {}, SECOND, True),
        ("gptq", {"dynamic": {r"-:.*\.1\.": {}}}, SECOND, False),
        ("gptq", {"dynamic": {r"-:.*\.0\.": {}}}, None, True),
        ("gptq", {"sym": True}, None, True),
        ("awq", {"modules_to_not_convert": ["up"]}, None, True),
        ("awq", {"modules_to_not_convert": ["layers.1."]}, SECOND, False),
        ("awq", {}, SECOND, True),
        ("bnb_nf4", {"llm_int8_skip_modules": ["model.layers.0"]}, None, True),
        ("bnb_nf4", {"llm_int8_skip_modules": ["model.layers.1"]}, SECOND, False),
        ("bnb_nf4", {"load_in_4bit": False, "load_in_8bit": True}, None, True),
        ("mlx_4", {FIRST: False}, None, True),
        ("mlx_4", {}, SECOND, False),
    ],
)
def test_the_layers_must_be_those_that_the_config_chooses(bf16, library, settings, wide, refused):
    arrays, config = layer(library)
    key = "quantization" if library == "mlx_4" else "quantization_config"
    config.setdefault(key, {"quant_method": "bitsandbytes"}).update(settings)
    assert is_refused(arrays | ({f"{wide}.weight": WEIGHT} if wide else {}), config) == refused


@pytest.mark.parametrize(
    ("case", "change"), [("ct_4", {"symmetric": True}), ("ct_scattered", {"actorder": None})]
)
def test_what_the_library_would_ignore_is_refused(bf16, case, change):
    arrays, config = recorded(case)
    assert not is_refused(arrays, config)
    for group in config["quantization_config"]["config_groups"].values():
        group["weights"] |= change
    assert is_refused(arrays, config)


@pytest.mark.parametrize("desc_act", [True, False])
def test_scattered_groups_need_desc_act(bf16, desc_act):
    arrays, config = as_gptq(WEIGHT, order=np.random.default_rng(0).permutation(64))
    config["quantization_config"]["desc_act"] = desc_act
    assert is_refused(arrays, config) != desc_act
