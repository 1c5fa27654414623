import numpy as np
import pytest
from safetensors.numpy import save_file
from support import DTYPES, FORMATS, cast, every_value, finding_ids, normal

import bf16cli

BFLOAT16 = DTYPES["bf16"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("stored", [np.float32, BFLOAT16, np.float16])
def test_scan_equals_a_plain_computation(bf16, dtype, stored):
    with np.errstate(all="ignore"):
        x = (normal(300_000) * np.exp(normal(300_000, 1, 5))).astype(stored)
    x[[5, 6, 7]] = np.nan, np.inf, 0
    wide = x.astype(np.float32)
    y, finite = cast(wide, dtype), np.isfinite(wide)
    kept, smallest = np.isfinite(y), {"bf16": -126, "e4m3": -6}.get(dtype, -14)
    total = bf16.json("scan", x, "--dtype", dtype)["total"]
    expected = {
        "count": x.size,
        "overflow": np.sum(finite & ~kept),
        "underflow": np.sum((y == 0) & (wide != 0)),
        "subnormal": np.sum((y != 0) & (np.abs(y) < 2.0**smallest)),
        "nan": 1,
        "inf": np.isinf(wide).sum(),
        "exact": DTYPES[dtype] is stored,
        "distinct_after": np.unique(y).size,
        "min": wide[finite].min(),
        "max": wide[finite].max(),
    }
    assert {key: total[key] for key in expected} == expected
    exact = wide[kept].astype(float)
    assert total["rel_l2"] == (
        "inf" if (~kept & (y != wide) & ~np.isnan(wide)).any() else total["rel_l2_finite"]
    )
    assert total["rel_l2_finite"] == pytest.approx(
        np.linalg.norm(y[kept] - exact) / np.linalg.norm(exact), rel=1e-6
    )


def test_update_counts_the_values_that_cannot_move(bf16):
    w = every_value()
    w = w[np.abs(w) < 1]
    stuck = (cast(w + 1e-5) == w) & (cast(w - 1e-5) == w)
    report = bf16.json("scan", w.astype(BFLOAT16), "--update 1e-5")
    assert report["total"]["stuck"] == stuck.sum()
    assert "lost-update" in finding_ids(report)


def test_scan_lists_the_worst_and_skips_integers(bf16):
    tensors = {f"layer.{n}": normal(50, n) for n in range(200)}
    tensors |= {"big": np.array([1e6], np.float32), "ids": np.arange(5000, dtype=np.int16)}
    save_file(tensors, "model.safetensors")
    report = bf16.json("scan model.safetensors --dtype f16")
    assert (report["total"]["tensors"], report["total"]["count"]) == (201, 10_001)
    assert (report["tensors"][0]["name"], report["tensors"][-1]["skipped"]) == ("big", True)
    assert len(bf16("scan model.safetensors").out.splitlines()) <= 24
    assert bf16("scan model.safetensors --top 300").out.count("layer.") == 200


def test_names_are_printed_as_text(bf16):
    save_file({"[red]a[/red]\x1b[2J": normal(3), "b": normal(3)}, "model.safetensors")
    for command in ("scan model.safetensors", "op relu model.safetensors"):
        ran = bf16(command)
        assert "[red]a[/red]\\x1b[2J" in ran.out + ran.err
        assert "\x1b" not in ran.out + ran.err


def test_compare_pairs_checkpoints_by_name(bf16):
    reference = {name: normal((40, 50), n) for n, name in enumerate("abc")} | {"ids": np.arange(4)}
    got = {name: v.astype(BFLOAT16) if name in "ab" else v for name, v in reference.items()}
    save_file(reference, "reference.safetensors")

    def compare(changes, status):
        save_file({n: v for n, v in (got | changes).items() if v is not None}, "got.safetensors")
        assert bf16("compare got.safetensors reference.safetensors").status == status
        return bf16.json("compare got.safetensors reference.safetensors", status=status)

    assert compare({}, 0)["verdict"] == "exact"
    assert compare({"c": cast(got["c"])}, 1)["cause"]["id"] == "narrow-output"
    assert compare({"c": got["c"] * 1.001}, 1)["tensors"][0]["name"] == "c"
    truncated = (reference["b"].view(np.uint32) >> 16).astype(np.uint16).view(BFLOAT16)
    worst = compare({"b": truncated}, 1)["tensors"][0]
    assert (worst["name"], worst["verdict"], worst["cause"]["id"]) == ("b", "fail", "truncation")
    assert compare({"a": None}, 1)["only_in_reference"] == ["a"]
    assert compare({"extra": got["a"]}, 1)["only_in_got"] == ["extra"]
    assert compare({"a": got["a"].reshape(50, 40)}, 1)["shape_mismatches"][0]["name"] == "a"
    assert compare({"ids": np.arange(1, 5)}, 1)["tensors"][0]["name"] == "ids"


@pytest.mark.parametrize("folder", ["ct_fp8_row", "ct_mxfp4", "ct_nvfp4", "modelopt_nvfp4"])
def test_a_quantised_checkpoint_is_measured_and_a_tolerance_decides(bf16, folder):
    quantised, original = FORMATS / folder, FORMATS / "llama_original.safetensors"
    report = bf16.json("compare", quantised, original)
    weights, errors = np.load(FORMATS / f"{folder}.expected.npz"), {}
    for name, weight in weights.items():
        wanted = bf16cli.cast(f"{original}:{name}", "f32").astype(float)
        errors[name] = np.linalg.norm(weight - wanted) / np.linalg.norm(wanted)
    assert {row["name"]: row["rel_l2"] for row in report["tensors"]} == pytest.approx(errors, 1e-5)
    worst = report["tensors"][0]
    assert (worst["name"], report["findings"]) == (max(errors, key=errors.get), [])
    for tolerance, status in (("--atol 10", 0), ("--atol 1e-6", 1)):
        assert bf16("compare", quantised, original, tolerance).status == status
    one = bf16.json("compare", [f"{quantised}:{worst['name']}", f"{original}:{worst['name']}"])
    assert one["rel_error"]["l2"] == worst["rel_l2"]


def test_a_wrong_scale_stands_out_from_what_the_format_costs():
    x = normal((8, 64))
    scale = np.abs(x).max(keepdims=True) / np.float32(448)
    stored = (x / scale).astype(DTYPES["e4m3"])

    def compared(factor, **others):
        return bf16cli.compare(
            {"weight": stored, "weight_scale": scale * factor}, {"weight": x, **others}
        )

    sound = compared(1)
    assert sound.tensors[0].rel_l2 == pytest.approx(sound.tensors[0].plain_cast_rel_l2)
    assert finding_ids(compared(2).to_dict()) == ["beyond-the-format"]
    assert (compared(np.nan).passed, compared(np.nan).findings[0].id) == (False, "bad-scale")
    unpaired = compared(1, bias=x[0])
    assert (unpaired.passed, unpaired.only_in_reference) == (False, ["bias"])
