"""`scan` with several formats, and with a tensor of steps."""

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import EXAMPLES, cast, finding_ids, normal

import bf16cli


def test_each_report_of_a_list_is_that_of_its_format_alone(bf16):
    model, names = EXAMPLES / "tiny.safetensors", ["f16", "fp8_block", "mxfp4", "nvfp4"]
    both = bf16.json("scan", model, "--dtype", ",".join(names))
    assert both == {"formats": {name: bf16.json("scan", model, "--dtype", name) for name in names}}
    assert list(bf16cli.scan(model, dtype=names).formats) == names
    screen = bf16("scan", model, "--dtype", ",".join(names)).out
    assert max(map(len, screen.splitlines())) <= 80


def test_a_stream_serves_every_format(bf16):
    formats = bf16.json("scan - --dtype bf16,e4m3", stdin="1\n1000\n")["formats"]
    assert [report["total"]["overflow"] for report in formats.values()] == [0, 1]


def test_bits_per_weight_count_the_scales():
    reports = bf16cli.scan(normal(256 * 256).reshape(256, 256), dtype="tf32,mxfp4,nvfp4,fp8_block")
    bits = [report.total.bits_per_weight for report in reports.formats.values()]
    assert bits == [19, 4.25, 4.5 + 32 / 256**2, 8 + 32 / 128**2]


@pytest.mark.parametrize(
    ("rule", "blocks", "error"), [("floor", 15, 0.111), ("even", 9, 0.109), ("rceil", 0, 0.113)]
)
def test_which_scale_rule_clips(bf16, rule, blocks, error):
    total = bf16.json("scan", EXAMPLES / "mx_weights.npy", "--dtype mxfp4 --scale-rule", rule)[
        "total"
    ]
    assert (total["clipped_blocks"], total["blocks"], round(total["rel_l2"], 3)) == (
        blocks,
        64,
        error,
    )


@pytest.mark.parametrize("dtype", ["bf16", "f16,mxfp4", "bf16,e4m3"])
def test_a_plot_is_drawn_even_of_exact_or_overflowing_tensors(bf16, tmp_path, dtype):
    pytest.importorskip("matplotlib")
    assert bf16("scan", EXAMPLES / "acts.safetensors", "--plot p.svg --dtype", dtype).status == 0
    assert all(name in (tmp_path / "p.svg").read_text() for name in dtype.split(","))
    assert "--force" in bf16.error("scan 1 --plot p.svg")


def test_a_lora_merged_in_bf16_is_mostly_lost(bf16):
    base, delta = EXAMPLES / "lora_base.npy", EXAMPLES / "lora_delta.npy"
    formats = bf16.json("scan", base, "--update", delta, "--dtype bf16,f16,f32")["formats"]
    assert [round(r["total"]["update_error"], 2) for r in formats.values()] == [0.8, 0.22, 0]
    assert ["lost-update" in finding_ids(r) for r in formats.values()] == [True, True, False]


@pytest.mark.parametrize("name", ["bf16", "tf32", "mxfp4", "fp8_block"])
def test_steps_pair_by_name_and_arrive_as_two_casts_say(name):
    weights = {"a": normal(600).reshape(3, 200), "b": normal(50, 1), "ids": np.arange(4)}
    step = normal(600, 2, 0.003).reshape(3, 200)
    report = bf16cli.scan(weights, update={"a": step}, dtype=name)
    before = bf16cli.cast(weights["a"], name).astype(float)
    arrived = bf16cli.cast(before + step, name) - before
    rows = {row.name: row for row in report.tensors}
    expected = np.linalg.norm(arrived - step) / np.linalg.norm(step)
    assert rows["a"].update_error == report.total.update_error == pytest.approx(expected, 1e-5)
    assert (rows["a"].stuck, rows["b"].update_error) == (np.sum(arrived == 0), None)


def test_a_number_is_still_a_step_in_every_format():
    x = cast(normal(64) / 8 + 1.5)
    stuck = [bf16cli.scan(x, update=1e-4, dtype=n).total.stuck for n in ("tf32", "e8m16", "mxfp8")]
    assert stuck == [64, 0, 64]


def test_steps_that_do_not_fit_are_refused(bf16):
    save_file({"a": normal(4), "b": normal(4)}, "w.safetensors")
    save_file({"a.lora_A": normal(4)}, "lora.safetensors")
    assert "a.lora_A" in bf16.error("scan w.safetensors --update lora.safetensors")
    assert "Name one" in bf16.error("scan w.safetensors --update", normal(4))
    assert "Shapes do not match" in bf16.error("scan w.safetensors:a --update", normal(5))
    assert "NaN" in bf16.error("scan w.safetensors:a --update 1,2,3,nan")


def test_the_screen_leads_with_what_a_step_can_move(bf16):
    # At 512 the spacing is 4 in bf16, and 0.5 in f16.
    one, both = (bf16("scan 1,2,3,512 --update 0.5 --dtype", d).out for d in ("bf16", "bf16,f16"))
    assert one.splitlines()[2] == "  A step of 0.5 can move 75% of the values."
    assert "cannot move 25% in bf16 and 0% in f16" in both.splitlines()[2]


def test_short_names_stay_beside_their_figures(bf16):
    weights = normal((8, 128))
    outliers = np.where(np.arange(128) % 32, weights, np.float32(3000))
    save_file({"w": weights, "out": outliers, "tiny": weights * np.float32(1e-7)}, "m.safetensors")
    lines = bf16("scan m.safetensors --dtype bf16,f16,mxfp4,nvfp4,fp8_row").out.splitlines()
    assert max(map(len, lines)) <= 80
    assert not {"w", "out", "tiny"} & {line.strip() for line in lines}
