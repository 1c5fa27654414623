"""An integer checkpoint against its original."""

import numpy as np
import pytest
from integer_layers import CASES, as_awq, as_gptq, original, recorded, saved
from support import normal

import bf16cli

SOUND = [
    case for case in CASES if case not in ("ct_3_ragged", "ct_3_padded_words", "autogptq_zero_of_0")
]
WEIGHT = normal((128, 256), scale=0.02)
ORDER = np.random.default_rng(0).permutation(256)


def judged(arrays, config, weight=WEIGHT, name="l.weight"):
    return bf16cli.compare(saved(arrays, config), {name: weight})


@pytest.mark.parametrize("case", SOUND)
def test_a_librarys_file_passes_until_a_scale_or_the_original_is_wrong(bf16, case):
    arrays, config = recorded(case)
    name = next((name for name in arrays if name.endswith("_proj")), "l.weight")
    report = judged(arrays, config, original(case), name)
    assert (report.verdict, report.findings) == ("close", [])
    assert not judged(arrays, config, original(case)[::-1], name).passed
    scale = arrays[next(n for n in sorted(arrays) if "scale" in n or n.endswith(("absmax", "SCB")))]
    # Where they are bytes, their levels lie far apart.
    scale.flat[0] = scale.flat[0] ^ 0x70 if scale.dtype == np.uint8 else 4 * scale.flat[0]
    assert not judged(arrays, config, original(case), name).passed


def test_scattered_groups_are_judged_as_they_were_quantised(bf16):
    # In the columns' own order, half of the groups would have far finer grids than they got.
    weight = WEIGHT * np.where(np.arange(256) < 32, 30, 1).astype(np.float32)
    arrays, config = as_gptq(weight, order=ORDER)
    report = judged(arrays, config, weight)
    assert report.verdict == "close"
    assert report.tensors[0].plain_cast_rel_l2 == pytest.approx(report.tensors[0].rel_l2, rel=0.1)
    arrays, config = as_gptq(WEIGHT, order=ORDER)
    arrays["l.scales"][2, 9] *= 2
    report = judged(arrays, config)
    assert report.failures == 32 and f"[9,{ORDER[64:96].min()}]" in report.findings[0].message


def test_a_transposed_layer_is_placed_in_the_originals_terms(bf16):
    arrays, config = as_gptq(WEIGHT, module="c_fc")
    config["model_type"] = "gpt2"
    assert judged(arrays, config, WEIGHT.T, "c_fc.weight").verdict == "close"
    arrays["c_fc.scales"][:, 9] *= 2
    assert "Column 9 " in judged(arrays, config, WEIGHT.T, "c_fc.weight").findings[0].message


@pytest.mark.parametrize("noise", [0, 0.003])
def test_a_zero_point_that_is_off_by_one_fails_with_or_without_calibration(bf16, noise):
    arrays, config = as_gptq(WEIGHT + noise * normal(WEIGHT.shape, 1), size=128)
    assert judged(arrays, config).passed
    wrong_format = {"quantization_config": config["quantization_config"] | {"format": "gptq_v2"}}
    assert not judged(arrays, wrong_format).passed
    arrays["l.qzeros"][1, 3] ^= 1
    assert judged(arrays, config).failures == 128


def test_a_nested_scale_may_be_as_far_off_as_its_rounding_allows(bf16):
    arrays, config = recorded("bnb_nf4_nested")
    # A scale may move by 0.7% of the outer one, which here is far larger than the first block's.
    arrays["l.weight.nested_absmax"] *= 100
    arrays["l.weight.absmax"][:] = 127
    weight = bf16cli.cast(saved(arrays, config) + ":l.weight", "f32")
    for factor, passes in ((0.7, True), (0.1, False)):
        original = weight.copy()
        original[0, :64] *= factor
        assert judged(arrays, config, original).passed == passes


def test_a_wrong_order_of_the_columns_fails(bf16):
    arrays, config = as_gptq(WEIGHT, order=ORDER)
    assert not judged(arrays | {"l.g_idx": np.sort(arrays["l.g_idx"])}, config).passed


def test_clipping_is_meant_only_where_the_library_searches_for_it(bf16):
    weight = WEIGHT.copy()
    weight[:, 5] = np.sign(weight[:, 5]) * 0.1
    clipped = weight.clip(-0.08, 0.08)
    assert judged(*as_awq(clipped), weight).passed
    # Each part is excused, but the whole is too far off.
    assert not judged(*as_awq((3 * weight).clip(-0.09, 0.09)), 3 * weight).passed
    scale = np.abs(clipped).max(axis=1, keepdims=True) / 7
    arrays = {"l.weight": np.rint(clipped / scale).astype("i1"), "l.weight_scale": scale}
    for observer, passes in (("minmax", False), ("mse", True)):
        weights = {"type": "int", "num_bits": 4, "strategy": "channel", "observer": observer}
        config = {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "config_groups": {"g": {"weights": weights}},
        }
        assert judged(arrays, {"quantization_config": config}, weight).passed == passes
