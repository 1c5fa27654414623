"""Each threshold of the verdict on a quantised checkpoint decides an answer.

Each function builds a checkpoint with a fault of a given size. A case has one size just under the
threshold and one just over it.
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from commands.compare.quantisers import LINKS, UP, quantised, smoothed
from integer_layers import as_gptq, saved
from safetensors.numpy import save_file
from support import ALL_DTYPES, normal
from threshold_cases import Case, on_either_side, threshold_tests

import bf16cli
from bf16cli.commands.compare import thresholds

WEIGHT, NOISE = normal((256, 256), scale=0.02), normal((256, 256), 1)
ALL, ROW, COLUMN, BLOCK = np.s_[:], np.s_[7], np.s_[:, 7], np.s_[7, 32:64]
# The relative error of a plain cast to e4m3.
FP8_ERROR = 0.0265


def report(got, original=WEIGHT):
    return bf16cli.compare(got, {"l.weight": original})


def verdict(weight, scheme="mxfp8", original=WEIGHT):
    return report(quantised(weight, scheme), original).verdict


def dequantised(got):
    return bf16cli.cast(got, "f32")


def noisy(where, size, weight=WEIGHT):
    """Adds a relative error of `size` times that of fp8, which changes no sign."""
    weight = weight.copy()
    weight[where] *= 1 + size * FP8_ERROR * np.sign(NOISE[where])
    return weight


def calibrated(size=1):
    """Adds an error that changes the signs of small weights throughout, as GPTQ's does."""
    return WEIGHT + np.float32(size * FP8_ERROR * 0.02) * NOISE


def with_noise_in(where):
    return lambda size: verdict(noisy(where, size))


def fails_with_an_exact_original(size):
    original = dequantised(quantised(WEIGHT, "mxfp8"))
    return (
        verdict(original * (1 + np.float32(size * FP8_ERROR) * NOISE), original=original) == "fail"
    )


def with_noise_in_a_tiny_row(scheme):
    def answer(size):
        original, weight = WEIGHT.copy(), WEIGHT.copy()
        original[ROW] *= 1e-6
        weight[ROW] = size * FP8_ERROR * 0.02 * np.sign(NOISE[ROW])
        return verdict(weight, scheme, original)

    return answer


def in_onnx_integers(largest, factors=1):
    """The integers go up to `largest`. The factors move from a norm to the columns."""
    onnx = pytest.importorskip("onnx")
    weight, norm, make = WEIGHT * np.float32(factors), np.ones(256, np.float32), onnx.helper
    scale = np.abs(weight).max() / np.float32(largest)
    arrays = {"l.weight": np.rint(weight / scale).astype(np.int8), "s": scale}
    node = make.make_node("DequantizeLinear", list(arrays), ["y"])
    arrays["norm.weight"] = norm / np.float32(factors)
    stored = [onnx.numpy_helper.from_array(np.asarray(x), name) for name, x in arrays.items()]
    with TemporaryDirectory() as folder:
        onnx.save(make.make_model(make.make_graph([node], "g", [], [], stored)), f"{folder}/m.onnx")
        return bf16cli.compare(
            f"{folder}/m.onnx", {"l.weight": WEIGHT, "norm.weight": norm}
        ).verdict


def in_integers(arrays, config, original=WEIGHT):
    with TemporaryDirectory() as folder:
        return report(saved(arrays, config, folder), original).verdict


def with_one_weight_clipped_to(share):
    original = WEIGHT.copy()
    original[ROW] *= 0.1
    weight = original.copy()
    original[7, 40], weight[7, 40] = 0.02, 0.02 * share
    return in_integers(*as_gptq(weight, 8), original)


def with_a_shifted_block(share):
    """The rest of its error is noise, which alone would pass for calibration."""
    weight = WEIGHT + np.float32(0.00016) * NOISE
    weight[BLOCK] = WEIGHT[BLOCK] + 0.001 * (
        share**0.5 + (1 - share) ** 0.5 * (-1) ** np.arange(32)
    )
    return in_integers(*as_gptq(weight, 8))


def with_error_in_a_quarter_of_the_columns(ratio):
    weight = WEIGHT.copy()
    # A plain cast to uint8_g32 is off by 0.0047 of the weights.
    weight[:, ::4] += np.float32(2 * (ratio**2 - 1) ** 0.5 * 0.0047 * 0.02) * NOISE[:, ::4]
    return in_integers(*as_gptq(weight, 8))


def with_groups_swapped(columns, factor=1.6, first_row=0):
    """In a noisy weight of two groups, so many columns of each get the other's scales."""
    wanted = normal((512, 64), scale=0.02)
    wanted[first_row:, 32:] *= np.float32(factor)
    if first_row:
        # Before that row, the two groups are the same.
        wanted[:first_row, 32:] = wanted[:first_row, :32]
    arrays, config = as_gptq(wanted + np.float32(0.003) * np.tile(normal((512, 32), 1), 2))
    arrays["l.g_idx"][2 : 2 + columns], arrays["l.g_idx"][34 : 34 + columns] = 1, 0
    with TemporaryDirectory() as folder:
        return report(saved(arrays, config, folder), wanted).tensors[0].failures == wanted.size


def with_a_rotary_base_times(factor):
    gguf = pytest.importorskip("gguf")
    with TemporaryDirectory() as folder:
        for name, base in (("a", 1e4 * factor), ("b", 1e4)):
            writer = gguf.GGUFWriter(f"{folder}/{name}.gguf", "llama")
            writer.add_rope_freq_base(base)
            writer.add_tensor("l.weight", WEIGHT)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
        return bf16cli.compare(f"{folder}/a.gguf", f"{folder}/b.gguf").verdict


def with_a_block_of_gguf_times(factor):
    """The file names an importance matrix."""
    gguf, weight = pytest.importorskip("gguf"), WEIGHT.copy()
    weight[BLOCK] *= factor
    with TemporaryDirectory() as folder:
        writer, kind = gguf.GGUFWriter(f"{folder}/m.gguf", "llama"), gguf.GGMLQuantizationType.Q5_0
        writer.add_string("quantize.imatrix.file", "imatrix.gguf")
        writer.add_tensor("l.weight", gguf.quantize(weight, kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return report(f"{folder}/m.gguf").verdict


def smoothed_in_integers(factor):
    return in_onnx_integers(127, np.where(np.arange(256) == 3, factor, 1))


def failures_with_blocks_of(width):
    """The first 32 weights of a row are lost."""
    original = normal((16, 2048))
    blocks = original.reshape(16, -1, width).copy()
    blocks[7, 0, :32] = 0
    scales = np.abs(blocks).max(axis=2) / 448
    stored = (blocks / scales[..., None]).astype(ALL_DTYPES["e4m3"]).reshape(original.shape)
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [1, width]}}
    with TemporaryDirectory() as folder:
        save_file({"l.weight": stored, "l.weight_scale": scales}, f"{folder}/model.safetensors")
        Path(folder, "config.json").write_text(json.dumps(config))
        return report(folder, original).failures


def failures_with_zeros(count, scheme="mxfp8"):
    weight = WEIGHT.copy()
    weight[7, :count] = 0
    return report(quantised(weight, scheme)).failures


def with_a_multiple(factor=1.11, noise=0.0, count=32):
    """One block is `factor` times its original. Only `count` of its weights are large."""
    weight = WEIGHT.copy()
    weight[BLOCK] = np.where(np.arange(32) < count, 2.0**-4, 0)
    original = noisy(BLOCK, noise, weight)
    original[BLOCK] /= factor
    return verdict(weight, original=original)


def with_a_wild_weight(size):
    """It lies in a small row, so that the tensor's error stays low."""
    original, weight = WEIGHT.copy(), calibrated()
    original[ROW] *= 0.02
    weight[ROW] *= 0.02
    original[7, 40], weight[7, 40] = 0, size * 0.02 * 0.02
    return verdict(weight, original=original)


def with_scales_times(where):
    def answer(factor):
        got = quantised(WEIGHT, "fp8_row")
        got["l.weight_scale"][where] *= factor
        return report(got).verdict

    return answer


def shrunk_in_4_bits(factor):
    return report(quantised(noisy(ALL, 5.5), "mxfp4"), WEIGHT / np.float32(factor)).verdict


def with_a_row_partly_replaced(share):
    original, weight = WEIGHT.copy(), calibrated()
    original[ROW] *= 0.1
    weight[ROW] = (1 - share) * original[ROW] + 0.0008 * NOISE[8]
    return verdict(weight, original=original)


def with_signs_changed(count):
    """One row is too far off for rounding, but not for calibration."""
    original, weight, at = WEIGHT.copy(), noisy(ROW, 3.5), np.arange(count)
    original[at, at], weight[at, at] = 1e-5, -1e-5
    return verdict(weight, original=original)


def with_a_table_times(factor):
    table = np.ones(8, np.float32)
    got = quantised(WEIGHT, "mxfp8") | {"table": table * np.float32(factor)}
    return bf16cli.compare(got, {"l.weight": WEIGHT, "table": table}).verdict


def moved_from_a_norm(factors, scheme, bias_factor=1):
    norm, factors = 1 + normal(256, 1, 0.1), np.float32(factors)
    bias = np.ones(256, np.float32)
    got = quantised(WEIGHT * factors, scheme)
    got |= {"norm.weight": norm / factors, "norm.bias": bias / factors * np.float32(bias_factor)}
    return bf16cli.compare(got, {"l.weight": WEIGHT, "norm.weight": norm, "norm.bias": bias})


def with_columns_times(columns, scheme):
    def answer(factor):
        factors = np.ones(256)
        factors[columns] = factor
        return moved_from_a_norm(factors, scheme).verdict

    return answer


def with_the_bias_times(factor):
    return moved_from_a_norm(np.exp(normal(256, 2)), "mxfp8", factor).verdict


def finds_moved_scales(spread):
    found = bf16cli.compare(
        *smoothed(LINKS[3:], "fp8_row", spread, spoil=(f"{UP}.weight", 9, 1.1))
    ).findings
    return "moved-scales" in [finding.id for finding in found]


def finds_a_changed_norm(change):
    norm, factors = np.ones(256, np.float32), np.float32(1 + change * np.sign(NOISE[0]))
    got = quantised(WEIGHT / factors, "mxfp8") | {"norm.weight": factors}
    # Moved scales are sought only in a checkpoint that has something wrong.
    got["l.weight_scale"][7, 0] += 1
    found = bf16cli.compare(got, {"l.weight": WEIGHT, "norm.weight": norm}).findings
    return "moved-scales" in [finding.id for finding in found]


def passes_up_to(name, answer, passing, failing, moved, verdict="close"):
    return on_either_side(name, answer, {passing: verdict, failing: "fail"}, moved)


def allowed_noise(times):
    """The verdicts on noise of so many times each behaviour's size, as it is listed here."""
    sizes = {
        "tf32-inputs": 0.0003,
        "bf16-inputs": 0.0022,
        "cast-inputs": 0.0022,
        "approximate-function": 1.5e-5,
        "split-k-rounded": 0.003,
        "scores-rounded": 0.0125,
        "bf16-accumulator": 0.0175,
        "f16-accumulator": 0.0022,
        "short-accumulator": 0.002,
    }
    reference = np.sign(WEIGHT[:16]) + WEIGHT[:16].astype(np.float64)
    noisy = {
        cause: np.float32(reference + times * size * NOISE[:16]) for cause, size in sizes.items()
    }
    return {bf16cli.compare(got, reference, allow=cause).verdict for cause, got in noisy.items()}


def with_noise_times(factor):
    return {cause: factor * size for cause, size in thresholds.MAX_NOISE_OF.items()}


def shrunk_by(share):
    got = WEIGHT[:16] * (1 - share + 1e-4 * NOISE[:16])
    return bf16cli.compare(got, WEIGHT[:16].astype(np.float64), allow="tf32-inputs").verdict


CASES = [
    on_either_side(
        "MAX_WEIGHTED_FACTOR",
        with_a_block_of_gguf_times,
        {0.5: "usual", 1.7: "usual", 1.8: "fail"},
        (1.6, 1.9),
    ),
    on_either_side(
        "MIN_SHARE_LEFT_BY_CLIPPING",
        lambda share: with_one_weight_clipped_to(share) == "fail",
        {0.48: True, 0.52: False},
        (0.45, 0.55),
    ),
    on_either_side("MAX_MISPLACED_SHARE", with_groups_swapped, {3: False, 4: True}, (0.08, 0.14)),
    on_either_side(
        "MAX_MISFIT_LEFT",
        lambda columns: with_groups_swapped(columns, 1.0),
        {0: False, 4: True},
        (0.1, 1.1),
    ),
    on_either_side(
        "ROWS_TO_PLACE_COLUMNS",
        lambda row: with_groups_swapped(4, first_row=row),
        {128: True, 256: False},
        (128, 512),
    ),
    on_either_side(
        "SETTING_TOLERANCE",
        with_a_rotary_base_times,
        {1.000008: "exact", 1.000012: "fail"},
        (6e-6, 1.4e-5),
    ),
    on_either_side("OFFSET_SHARE", with_a_shifted_block, {0.7: "usual", 0.8: "fail"}, (0.65, 0.85)),
    on_either_side(
        "MAX_UNEVEN_TENSOR_RATIO",
        with_error_in_a_quarter_of_the_columns,
        {4.2: "usual", 4.8: "fail"},
        (3.9, 5.1),
    ),
    on_either_side(
        "MAX_NOISE_OF",
        allowed_noise,
        {1.7: {"usual"}, 2.6: {"fail"}},
        (with_noise_times(0.7), with_noise_times(1.5)),
    ),
    on_either_side("TF32_SHRINKAGE", shrunk_by, {1.2e-3: "usual", 1.8e-3: "fail"}, (4e-4, 1.2e-3)),
    on_either_side(
        "ROUNDING_COST", fails_with_an_exact_original, {1.65: False, 1.85: True}, (0.19, 0.24)
    ),
    passes_up_to(
        "MIN_SHARE_WITH_SHARED_SCALE",
        with_noise_in_a_tiny_row("fp8_block"),
        1.4,
        1.8,
        (1 / 8, 1 / 2),
    ),
    passes_up_to(
        "MIN_SHARE_WITH_OWN_SCALE",
        with_noise_in_a_tiny_row("fp8_row"),
        0.04,
        0.055,
        (1 / 8192, 1 / 2048),
    ),
    passes_up_to("UNUSED_INTEGER_BITS", in_onnx_integers, 40, 25, (0, 2)),
    on_either_side("MAX_BLOCK_WIDTH", failures_with_blocks_of, {256: 256, 512: 32}, (128, 512)),
    Case(
        "RUN_LENGTH",
        lambda: (failures_with_zeros(16, "fp8_row"), failures_with_zeros(32, "fp8_row")),
        (32, 32),
        (16, 64),
    ),
    passes_up_to("MAX_TENSOR_RATIO", with_noise_in(ALL), 1.85, 2.1, (1.8, 2.2), "usual"),
    passes_up_to("MAX_ROW_RATIO", with_noise_in(ROW), 2.6, 3, (2.7, 3.3)),
    passes_up_to("MAX_COLUMN_RATIO", with_noise_in(COLUMN), 3.75, 4.1, (3.6, 4.4)),
    passes_up_to("MAX_BLOCK_RATIO", with_noise_in(BLOCK), 5.3, 5.85, (4.5, 5.5)),
    passes_up_to("MAX_RATIO_OF_A_MULTIPLE", with_a_multiple, 1.095, 1.101, (2, 3)),
    on_either_side(
        "MAX_CLOSE_RATIO", with_noise_in(ALL), {0.9: "close", 1.05: "usual"}, (1.15, 1.35)
    ),
    passes_up_to(
        "MAX_CALIBRATED_TENSOR_RATIO",
        lambda size: verdict(calibrated(size)),
        2.5,
        2.7,
        (2.3, 2.7),
        "usual",
    ),
    passes_up_to("MAX_CALIBRATED_PART_RATIO", with_a_wild_weight, 37, 46, (200, 300), "usual"),
    passes_up_to("CHANCE_DEVIATIONS", with_scales_times(ROW), 1.03, 1.038, (5, 7)),
    passes_up_to("SCALE_ROUNDING", with_scales_times(ALL), 1.008, 1.013, (2.0**-8, 2.0**-6)),
    passes_up_to("SHRINKAGE_FACTOR", shrunk_in_4_bits, 0.91, 0.895, (1.5, 2.5), "usual"),
    passes_up_to("MAX_SHRINKING_ERROR", shrunk_in_4_bits, 0.91, 0.895, (1.5, 2.5), "usual"),
    passes_up_to(
        "MULTIPLE_SHARE", lambda noise: with_a_multiple(noise=noise), 1.5, 1.1, (0.85, 0.95)
    ),
    passes_up_to("MULTIPLE_WEIGHTS", lambda count: with_a_multiple(count=count), 3, 5, (2, 6)),
    passes_up_to(
        "UNRELATED_FACTOR_GAP", with_a_row_partly_replaced, 0.44, 0.54, (0.4, 0.6), "usual"
    ),
    on_either_side("MAJORITY", failures_with_zeros, {128: 128, 160: 256}, (0.4, 0.7)),
    passes_up_to("CALIBRATED_SIGN_FLIP_SHARE", with_signs_changed, 34, 30, (0.1, 0.15), "usual"),
    passes_up_to("UNQUANTISED_EPSILONS", with_a_table_times, 1.0042, 1.0046, (0.5, 0.625)),
    on_either_side(
        "MIN_NORM_CHANGE", finds_a_changed_norm, {0.003: False, 0.005: True}, (2.0**-9, 2.0**-7)
    ),
    passes_up_to(
        "FACTOR_UNCERTAINTY", with_the_bias_times, 1.014, 1.018, (2.0**-7, 2.0**-6), "usual"
    ),
    on_either_side(
        "MAX_ERROR_LEFT_BY_FACTORS", finds_moved_scales, {0.005: False, 0.009: True}, (0.9, 1.1)
    ),
    passes_up_to(
        "MAX_SMOOTHED_RATIO", with_columns_times(np.s_[::32], "mxfp4"), 13, 16, (3.5, 4.5), "usual"
    ),
    passes_up_to("KEPT_ERROR", smoothed_in_integers, 13.7, 15.2, (0.09, 0.11), "usual"),
    passes_up_to("LOST_ERROR", with_columns_times(3, "fp8_row"), 6e-6, 5e-6, (0.6, 0.8), "usual"),
    passes_up_to(
        "EXTREME_SPAN", with_columns_times(3, "mxfp4"), 3000, 6000, (2.0**11, 2.0**13), "usual"
    ),
]

test_each_threshold, test_none_is_missing = threshold_tests(thresholds, CASES)
