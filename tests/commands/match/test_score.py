"""The corpus of `match`, in part. `benchmarks/matching.py` scores all of it."""

import pytest

from bf16cli import match

torch = pytest.importorskip("torch")
from corpus.matching import FAMILIES  # noqa: E402
from corpus.matching.family import cases_of  # noqa: E402

from bf16cli.commands.match import run  # noqa: E402

pytestmark = pytest.mark.usefixtures("torch")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def judged(case, **options):
    return match(case.kernel, case.reference, *case.inputs, **options)


def name(family):
    return family.__name__


@pytest.mark.parametrize("family", FAMILIES, ids=name)
def test_correct_kernels_pass_and_faulty_ones_fail(family, monkeypatch):
    monkeypatch.setattr(run, "line_cause", lambda *_: None)
    dtype = DTYPES[FAMILIES.index(family) % 3]
    cases = list(cases_of(family, dtype, 1, latent=False))
    assert {bool(case.fault) for case in cases} == {True, False}
    assert [case.name for case in cases if judged(case).passed == bool(case.fault)] == []


@pytest.mark.parametrize(
    ("case_name", "cause"),
    [
        ("GroupNormSilu/eager/eps", "wrong-parameter"),
        ("GroupNormSilu/fused/unbiased", "unbiased-variance"),
        ("GroupNormSilu/fused/gelu", "other-op"),
        ("GroupNormSilu/fused/no bias", "missing-step"),
        ("GroupNormSilu/fused/constant mean", "scale-factor"),
        ("LoraLinear/eager/last input", "dropped-terms"),
        ("LoraLinear/fused/fp8", "rounded-step"),
        ("AlibiDecode/fused/length", "other-op"),
        ("Distillation/fused/temperature", "wrong-parameter"),
    ],
)
def test_the_cause_names_the_line(case_name, cause):
    family = next(each for each in FAMILIES if case_name.startswith(name(each)))
    case = next(c for c in cases_of(family, torch.float16, 1, False) if c.name == case_name)
    found = judged(case).cause
    assert found.id == cause
    assert found.line in case.lines


@pytest.mark.parametrize("family", [each for each in FAMILIES if each.latent], ids=name)
def test_the_sweep_finds_latent_faults(family, monkeypatch):
    monkeypatch.setattr(run, "line_cause", lambda *_: None)
    correct, *_, faulty = cases_of(family, torch.bfloat16, 0, latent=True)
    assert judged(faulty).passed
    options = {"sweep": True, "vary_sizes": family.free_lengths}
    assert judged(faulty, **options).variation
    assert judged(correct, **options).passed
