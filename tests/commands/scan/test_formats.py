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


def with_outliers(columns, rows=128):
    weights = normal((rows, 256)) * np.float32(0.02)
    weights[:, :columns] *= 300
    return weights


@pytest.mark.parametrize(("columns", "rows"), [(1, 128), (2, 128), (1, 5000)])
def test_outliers_do_not_hide_the_error_of_the_other_values(bf16, columns, rows):
    weights = with_outliers(columns, rows)
    rest, errors = weights[:, columns:], (bf16cli.cast(weights, "fp8_row") - weights)[:, columns:]
    report = bf16.json("scan", weights, "--dtype fp8_row")
    expected = np.linalg.norm(errors) / np.linalg.norm(rest)
    assert report["total"]["rel_l2_ordinary"] == pytest.approx(expected, rel=0.05)
    assert "flattered" in finding_ids(report)
    words = bf16("scan", weights, "--dtype bf16,fp8_row").words
    assert ("on the others, it is 0.026" in words) == (columns == 1)


@pytest.mark.parametrize("dtype", ["fp8_row", "fp8_block", "mxfp4", "nvfp4"])
def test_plain_sparse_or_short_data_has_no_outliers(dtype):
    plain = normal((64, 256))
    tensors = {"plain": plain, "sparse": plain * (plain > 2.5), "short": normal((64, 3))}
    assert not any(row.rel_l2_ordinary for row in bf16cli.scan(tensors, dtype=dtype).tensors)


def test_the_headline_gives_a_worst_tensor_only_if_its_error_matters(bf16):
    def headline(tensors, formats):
        report = bf16cli.scan(tensors, dtype=formats)
        worst = max(row.rel_l2 for row in report.formats[formats[0]].tensors)
        return f"{worst:.3g}" in " ".join(repr(report).split("\n\n")[1].split())

    # fp8_row holds a row of one magnitude exactly.
    signs = np.sign(normal((64, 256))) * np.float32(0.3)
    assert headline({"a": signs, "b": signs, "c": normal((8, 256))}, ["fp8_row", "bf16"])
    weights = {str(n): cast(normal((256, 256), n, 0.1 if n else 0.005)) for n in range(3)}
    assert not headline(weights, ["f16", "nvfp4"])


def test_the_median_of_two_tensors_is_the_worse(bf16):
    save_file({"a": normal((64, 256)), "b": np.ones((64, 256), np.float32)}, "m.safetensors")
    words = bf16("scan m.safetensors --dtype fp8_row,mxfp4").words
    assert "is 0.026" in words.partition("in fp8_row")[0]


def test_tensors_rank_by_lost_values_that_matter_and_then_by_error():
    errors = [r.rel_l2 for r in bf16cli.scan(EXAMPLES / "tiny.safetensors", dtype="e4m3").tensors]
    assert errors == sorted(errors, reverse=True)
    tensors = {"few": [1e-9, 1, 1, 1, 1], "rough": [1.06], "many": [1, 1e-9], "over": [1e4]}
    names = [row.name for row in bf16cli.scan(tensors, dtype="e4m3").tensors]
    assert names == ["over", "many", "rough", "few"]


@pytest.mark.parametrize("command", ["scan -", "scan - --dtype bf16,f32", "convert - out.npy"])
def test_integers_that_collide_come_before_the_error(bf16, command):
    words = bf16(command, stdin="\n".join(map(str, range(4096)))).words
    assert words.index("Only 769 distinct values are left") < words.index("relative L2")


def test_the_advice_on_converting_a_checkpoint_works_at_once(bf16):
    save_file({"a": normal(32), "b": normal(32)}, "m.safetensors")
    error = bf16.error("convert m.safetensors t.safetensors --dtype nvfp4")
    assert "convert m.safetensors:a to out.npy" in error
    assert bf16("convert m.safetensors:a out.npy --dtype nvfp4").status == 0
    assert ".npy" not in bf16.error("convert m.safetensors t.pt")


def test_names_leave_most_of_a_plot_to_the_data():
    pytest.importorskip("matplotlib")
    from bf16cli.commands.scan.plot import scan_figure

    figure = scan_figure({"e4m3": bf16cli.scan(EXAMPLES / "tiny.safetensors", dtype="e4m3")})
    figure.draw_without_rendering()
    assert figure.axes[1].get_position().height > 0.6
    assert "0.mlp.up_proj" in [label.get_text() for label in figure.axes[1].get_xticklabels()]


def test_a_plot_shows_the_error_that_outliers_hide():
    pytest.importorskip("matplotlib")
    from bf16cli.commands.scan.plot import scan_figure

    weights = normal((64, 256))
    weights[:, 7] *= 200
    report = bf16cli.scan({"w": weights}, dtype="nvfp4")
    drawn = [tuple(line.get_ydata()) for line in scan_figure({"": report}).axes[1].lines]
    assert (report.tensors[0].rel_l2, report.tensors[0].rel_l2_ordinary) in drawn


@pytest.mark.parametrize("dtype", ["e4m3", "e4m13"])
def test_a_clipped_value_has_one_exponent(dtype):
    report = bf16cli.scan([1, 200, 600, 1100], dtype=dtype, overflow="saturate")
    assert [(e.exponent, e.count) for e in report.exponents] == [(0, 1), (7, 1), (9, 1), (10, 1)]


def test_the_plot_of_many_tensors_names_the_worst_in_its_legend():
    pytest.importorskip("matplotlib")
    from bf16cli.commands.scan.plot import scan_figure

    weights = {f"layer{n}": np.linspace(0.1, 0.9, 64, dtype=np.float32) for n in range(20)}
    weights["layer7"] = weights["layer7"] * 1e-6
    figure = scan_figure(bf16cli.scan(weights, dtype="f16,bf16").formats)
    assert "layer7 " in figure.legends[0].get_texts()[0].get_text()
    # Text among the dots would overlap wherever two formats have about the same error.
    assert not figure.axes[1].texts
