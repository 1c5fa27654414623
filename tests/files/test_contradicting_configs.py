"""A library goes by the config, so a checkpoint that contradicts its own does not pass."""

import numpy as np
import pytest
from integer_layers import as_awq, as_gptq, original, recorded, saved
from support import ALL_DTYPES, finding_ids, normal

import bf16cli

WEIGHT = normal((64, 64), scale=0.02)
FIRST, SECOND = "model.layers.0.up", "model.layers.1.up"


def is_refused(arrays, config):
    try:
        bf16cli.convert(saved(arrays, config), "out.safetensors", dtype="f32", force=True)
    except bf16cli.InputError:
        return True
    return False


def layer(library, module=FIRST):
    """The stored tensors, the config and the original."""
    if library in ("gptq", "awq"):
        pack = as_gptq if library == "gptq" else as_awq
        return *pack(WEIGHT, module=module), {f"{module}.weight": WEIGHT}
    arrays, config = recorded(library)
    arrays = {module + name[1:]: array for name, array in arrays.items()}
    return arrays, config, {f"{module}.weight": original(library)}


def contradicts(arrays, config, weights):
    report = bf16cli.compare(saved(arrays, config), weights, max_error=1).to_dict()
    assert (report["verdict"] == "fail") == ("settings-differ" in finding_ids(report))
    # The weights themselves are in no doubt.
    assert not is_refused(arrays, config)
    return report["verdict"] == "fail"


SKIP, EMBEDDING = "llm_int8_skip_modules", "model.embed_tokens"


@pytest.mark.parametrize(
    ("library", "settings", "wide", "fails"),
    [
        ("ct_4", {"ignore": ["lm_head"]}, "lm_head", False),
        ("ct_4", {}, "lm_head", True),
        ("ct_4", {}, EMBEDDING, False),
        ("ct_4", {}, SECOND, True),
        ("ct_4", {}, "model.layers.0.down_proj", True),
        ("ct_4", {"ignore": [FIRST]}, None, True),
        ("ct_4", {"ignore": ["re:.*up$"]}, None, True),
        ("ct_4", {"ignore": ["Linear"]}, None, True),
        ("ct_4", {"ignore": ["Embedding"]}, EMBEDDING, False),
        ("ct_4", {"ignore": ["Router"]}, SECOND, False),
        ("ct_4", {"ignore": ["model.language_model.layers.1.up"]}, SECOND, False),
        ("ct_4", {"quantization_status": "frozen"}, None, True),
        ("ct_4_in_bytes", {"quantization_status": "frozen"}, None, True),
        ("gptq", {}, "lm_head", False),
        ("gptq", {}, SECOND, True),
        ("gptq", {"dynamic": {r"-:.*\.1\.": {}}}, SECOND, False),
        ("gptq", {"dynamic": {r"-:.*\.0\.": {}}}, None, True),
        ("gptq", {"dynamic": {r"+:.*\.0\.": {}, "-:.*": {}}}, SECOND, False),
        ("awq", {"modules_to_not_convert": ["up"]}, None, True),
        ("awq", {"modules_to_not_convert": ["layers.1."]}, SECOND, False),
        ("awq", {}, SECOND, True),
        ("bnb_nf4", {SKIP: ["model.layers.0"]}, None, True),
        ("bnb_nf4", {SKIP: ["model.layers.*.up"]}, None, True),
        ("bnb_nf4", {SKIP: ["model.layers.0."]}, None, True),
        ("bnb_int8", {SKIP: ["p"]}, None, True),
        ("bnb_nf4", {SKIP: ["*.gate", "model.layers.1"]}, SECOND, False),
        ("bnb_nf4", {"load_in_4bit": False, "load_in_8bit": True}, None, True),
        ("bnb_nf4", {"quant_method": "fp8"}, None, True),
        ("mlx_4", {FIRST: False}, None, True),
        ("mlx_4", {}, SECOND, False),
        ("mlx_4", {SECOND: True}, SECOND, True),
        ("bnb_nf4", {}, "lm_head", False),
        ("bnb_nf4", {SKIP: []}, "lm_head", True),
        ("bnb_nf4", {SKIP: ["lm_head"]}, "lm_head", False),
        ("bnb_nf4", {}, "model.layers.0.mlp.down_proj", True),
        ("bnb_nf4", {}, "model.layers.0.mlp.experts.0.down_proj", False),
        # In a model of several modalities, transformers has other names for the layers.
        ("bnb_nf4", {SKIP: ["model.layers.0"]}, "visual.proj", False),
        ("bnb_nf4", {SKIP: ["model.language_model"]}, "visual.proj", False),
    ],
)
def test_the_layers_must_be_those_that_the_config_chooses(bf16, library, settings, wide, fails):
    arrays, config, weights = layer(library)
    key = "quantization" if library == "mlx_4" else "quantization_config"
    config.setdefault(key, {"quant_method": "bitsandbytes"}).update(settings)
    more = {f"{wide}.weight": WEIGHT} if wide else {}
    assert contradicts(arrays | more, config, weights | more) == fails


STATIC = {"dynamic": False, "strategy": "tensor"}


@pytest.mark.parametrize(
    ("change", "stored", "fails"),
    [
        ({"targets": ["Linear", "Embedding"]}, [], True),
        ({"targets": ["Embedding"]}, [], True),
        ({"targets": ["re:.*(up|embed_tokens)$"]}, [], True),
        ({"targets": ["re:.*down$"]}, [], True),
        ({"targets": ["re:.*up$"]}, [], False),
        ({"targets": ["Conv1D"]}, [], False),
        ({"input_activations": {"dynamic": True}}, [], False),
        ({"input_activations": STATIC}, [], True),
        ({"input_activations": STATIC}, ["input_scale"], False),
        ({"input_activations": STATIC | {"symmetric": False}}, ["input_scale"], True),
        ({"output_activations": STATIC}, ["input_scale"], True),
        ({"input_activations": {"dynamic": "local", "strategy": "tensor_group"}}, [], True),
    ],
)
def test_a_group_must_find_its_layers_and_their_scales(bf16, change, stored, fails):
    arrays, config, weights = layer("ct_4")
    config["quantization_config"]["config_groups"]["group_0"] |= change
    arrays |= {f"{FIRST}.{leaf}": np.ones(1, np.float32) for leaf in stored}
    more = {f"{EMBEDDING}.weight": WEIGHT}
    assert contradicts(arrays | more, config, weights | more) == fails


@pytest.mark.parametrize(
    ("scale", "settings"),
    [
        ("weight_scale_inv", {"quant_method": "fp8", "activation_scheme": "static"}),
        (
            "weight_scale",
            {
                "quant_method": "modelopt",
                "quant_algo": "FP8",
                "config_groups": {"g": {"targets": ["Linear"], "input_activations": STATIC}},
            },
        ),
    ],
)
def test_static_activations_of_fp8_need_their_scale(bf16, scale, settings):
    stored, one = WEIGHT.astype(ALL_DTYPES["e4m3"]), np.ones((1, 1), np.float32)
    arrays, config = {"l.weight": stored, f"l.{scale}": one}, {"quantization_config": settings}
    weights = {"l.weight": stored.astype(np.float32)}
    assert contradicts(arrays, config, weights)
    assert not contradicts(arrays | {"l.input_scale": one}, config, weights)


@pytest.mark.parametrize("case", ["bnb_nf4", "bnb_int8"])
def test_a_models_config_must_say_that_it_is_quantised(bf16, case):
    arrays, _, weights = layer(case)
    assert not contradicts(arrays, {}, weights)
    assert contradicts(arrays, {"model_type": "llama"}, weights)
    config = {"quantization_config": {"load_in_4bit" if "4" in case else "load_in_8bit": True}}
    assert not contradicts(arrays, config | {"model_type": "llama"}, weights)
    head, _, weights = layer(case, "lm_head")
    assert contradicts(head, config, weights)


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({"sym": True}, True),
        ({"dynamic": {"-:(": {}}}, True),
        ({"dynamic": {"+:.*up": {"bits": 8}}}, True),
        ({"dynamic": {".*up": {"group_size": 64}}}, True),
        ({"dynamic": {"+:.*up": {"sym": True}}}, True),
        ({"dynamic": {"+:.*down": {"bits": 8}}}, False),
        ({"dynamic": {"+:.*up": {"bits": 4}, "+:.*": {"bits": 8}}, "bits": 8}, False),
        ({"dynamic": {"+:.*down": {"bits": 4}}, "bits": 8}, True),
    ],
)
def test_a_layer_of_gptq_is_read_by_its_own_settings(bf16, settings, refused):
    arrays, config, _ = layer("gptq")
    config["quantization_config"] |= settings
    assert is_refused(arrays, config) == refused


@pytest.mark.parametrize(("named", "refused"), [("re:.*up$", True), ("re:.*down$", False)])
def test_a_layer_is_read_by_the_group_that_targets_it(bf16, named, refused):
    arrays, config, _ = layer("ct_4")
    other = recorded("ct_8")[1]["quantization_config"]["config_groups"]["group_0"]
    config["quantization_config"]["config_groups"]["group_1"] = other | {"targets": [named]}
    assert is_refused(arrays, config) == refused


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


QUERIES = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(("module", "is_sure"), [(QUERIES, True), ("embed_out", False)])
def test_a_skip_list_is_judged_only_where_the_names_are_known(bf16, module, is_sure):
    arrays, config, weights = layer("bnb_nf4", module)
    config["quantization_config"] = {"quant_method": "bitsandbytes", SKIP: [module]}
    assert contradicts(arrays, config, weights) == is_sure
    notes = bf16cli.compare(saved(arrays, config), weights).notes
    assert any("cannot tell" in note for note in notes) != is_sure


@pytest.mark.parametrize(
    ("change", "of_weights", "fails"),
    [
        ({}, {}, False),
        ({"targets": ["Conv2d"]}, {}, True),
        ({"targets": ["FalconLinear"]}, {}, False),
        ({"format": "int-quantized"}, {}, True),
        ({}, {"dynamic": True}, True),
    ],
)
def test_a_group_must_describe_its_layers_as_they_are_stored(bf16, change, of_weights, fails):
    arrays, config, weights = layer("ct_4", QUERIES)
    entries = config["quantization_config"]
    entries["format"] = change.get("format", entries["format"])
    entries["config_groups"]["group_0"] |= change
    entries["config_groups"]["group_0"]["weights"] |= of_weights
    assert contradicts(arrays, config, weights) == fails


@pytest.mark.parametrize(("named", "fails"), [("self_attn.q_proj", False), ("mlp.up_proj", True)])
def test_gptq_quantises_only_the_modules_that_it_lists(bf16, named, fails):
    arrays, config, weights = layer("gptq", QUERIES)
    config["quantization_config"]["modules_in_block_to_quantize"] = [[named]]
    assert contradicts(arrays, config, weights) == fails


@pytest.mark.parametrize(("library", "fails"), [("ct_4", True), ("awq", True), ("mlx_4", False)])
def test_a_quantising_config_needs_a_quantised_weight(bf16, library, fails):
    _, config, weights = layer(library)
    assert contradicts(weights, config, weights) == fails


@pytest.mark.parametrize(
    ("ignore", "kind", "fails"),
    [
        ([], "LlamaForCausalLM", True),
        (["lm_head"], "LlamaForCausalLM", False),
        ([], "Llama", False),
    ],
)
def test_a_tied_head_cannot_be_quantised_alone(bf16, ignore, kind, fails):
    arrays, config, weights = layer("ct_4")
    config |= {"tie_word_embeddings": True, "architectures": [kind]}
    config["quantization_config"]["ignore"] = ignore
    more = {f"{EMBEDDING}.weight": WEIGHT}
    assert contradicts(arrays | more, config, weights | more) == fails


@pytest.mark.parametrize("value", [1, 0, -1, np.nan, np.inf])
@pytest.mark.parametrize("name", [f"{QUERIES}.input_scale", "model.layers.0.self_attn.k_scale"])
def test_a_scale_of_activations_must_be_a_positive_number(bf16, name, value):
    arrays, config, weights = layer("ct_4", QUERIES)
    arrays |= {name: np.full(1, value, np.float32), f"{QUERIES}.input_zero_point": np.zeros(1)}
    folder = saved(arrays, config)
    compared = bf16cli.compare(folder, weights, max_error=1)
    for report in (compared, bf16cli.scan(folder)):
        assert ("bad-scale" in finding_ids(report.to_dict())) == (value != 1)
    assert compared.passed == (value == 1)
    assert not is_refused(arrays, config)


ROTARY = {"rope_theta": 5e5, "rope_scaling": {"type": "linear", "factor": 2}}
SLIDING_BASE = {"rope_parameters": {"full_attention": {}, "sliding_attention": {"rope_theta": 1e4}}}


@pytest.mark.parametrize(
    ("mine", "theirs", "fails"),
    [
        ({"rms_norm_eps": 1e-6}, {"rms_norm_eps": 1e-5}, True),
        ({"dtype": "float16", "pad_token_id": 1}, {"dtype": "bfloat16", "pad_token_id": 0}, False),
        (
            {"rope_parameters": {"rope_theta": 5e5, "rope_type": "linear", "factor": 2.0}},
            ROTARY,
            False,
        ),
        (ROTARY | {"rope_theta": 1e4}, ROTARY, True),
        (ROTARY | {"rope_scaling": None}, ROTARY, True),
        ({}, ROTARY, False),
        ({"text_config": {"hidden_act": "gelu"}}, {"text_config": {"hidden_act": "silu"}}, True),
        ({"sliding_window": 8}, {"sliding_window": 16}, True),
        ({"sliding_window": 8, "use_sliding_window": False}, {"sliding_window": 16}, True),
        ({"sliding_window": None}, {"sliding_window": 16}, True),
        ({"sliding_window": None}, {"sliding_window": 16, "use_sliding_window": False}, False),
        ({"final_logit_softcapping": None}, {"final_logit_softcapping": 30.0}, True),
        ({"head_dim": 64}, {"head_dim": None}, False),
        ({"layer_types": ["full_attention"]}, {"layer_types": ["sliding_attention"]}, True),
        ({"sliding_window": 8, "layer_types": ["full_attention"]}, {"sliding_window": 8}, True),
        ({"model_type": "ministral"}, {"model_type": "mistral"}, False),
        (SLIDING_BASE, {"rope_local_base_freq": 1e4}, False),
        (SLIDING_BASE, {"rope_local_base_freq": 1e6}, True),
        ({"use_parallel_residual": False}, {"use_parallel_residual": True}, True),
        ({"model_type": "gemma"}, {"model_type": "gemma2"}, True),
        ({"text_config": {"model_type": "qwen2_vl_text"}}, {"model_type": "qwen2_vl"}, False),
        ({"model_type": "llama"}, {"tie_word_embeddings": True}, True),
        ({"model_type": "gemma"}, {"tie_word_embeddings": True}, False),
    ],
)
def test_the_configs_other_settings_must_be_the_originals(bf16, mine, theirs, fails):
    arrays, config, weights = layer("gptq")
    more = {f"{EMBEDDING}.weight": WEIGHT}
    original = saved(weights | more, theirs, "original")
    assert contradicts(arrays | more, config | mine, original) == fails


def test_a_setting_that_is_not_known_is_named_if_it_differs(bf16):
    arrays, config, weights = layer("gptq")
    folder = saved(arrays, config | {"swiglu_limit": 7, "use_cache": False})
    original = saved(weights, {"swiglu_limit": 5, "use_cache": True}, "original")
    said = bf16("compare", str(folder), str(original)).err
    assert ("swiglu_limit" in said, "use_cache" in said) == (True, False)


def test_weights_whose_scales_are_not_yet_applied_get_no_verdict(bf16):
    _, config, weights = layer("ct_4")
    config["quantization_config"] |= {"format": "dense", "quantization_status": "frozen"}
    folder = saved(weights | {f"{FIRST}.weight_scale": np.ones((64, 2), np.float32)}, config)
    with pytest.raises(bf16cli.InputError, match="save_compressed"):
        bf16cli.compare(folder, weights)


def test_rearranged_experts_get_no_verdict_but_a_missing_one_fails(bf16):
    arrays, config, weights = layer("gptq")
    arrays["moe.switch_mlp.up_proj.weight"] = np.stack([WEIGHT, WEIGHT])
    experts = {f"moe.experts.{n}.w3.weight": WEIGHT for n in range(2)}
    with pytest.raises(bf16cli.InputError, match="stacked"):
        bf16cli.compare(saved(arrays, config), weights | experts)
    experts["moe.experts.2.w3.weight"] = WEIGHT
    assert not bf16cli.compare(saved(arrays, config), weights | experts).passed
