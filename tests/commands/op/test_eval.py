import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import EXAMPLES, finding_ids, normal

from bf16cli.ops import catalogue
from bf16cli.ops.parser import MAX_DEPTH, MAX_LENGTH, parse


@pytest.mark.parametrize(
    ("formula", "x", "cure", "true"),
    [
        ("log(1+x)", 1e-20, "log1p(x)", 1e-20),
        ("exp(x)-1", 1e-20, "expm1(x)", 1e-20),
        ("1-sigmoid(x)", 50, "sigmoid(-x)", np.exp(-50)),
        ("log(sigmoid(x))", 50, "log_sigmoid(x)", -np.exp(-50)),
        ("log(1+exp(2*x))", -25, "softplus(2*x)", np.exp(-50)),
    ],
)
def test_known_traps_get_their_cure_and_a_right_reference(bf16, formula, x, cure, true):
    report = bf16.json("eval", [formula], f"x={x}")
    assert report["results"]["reference"] == pytest.approx(true, rel=1e-6, abs=0)
    assert report["steps"][-1]["cure"] == cure
    assert any(cure in finding["message"] for finding in report["findings"])


@pytest.mark.parametrize(
    ("command", "mark", "step"),
    [
        ("'(a+b)-a' a=256 b=0.5", "absorption", "a + b"),
        ("'a*b+c' a=1.0625 b=1.0625 c=-1.125", "cancellation", "a*b + c"),
        ("'x*x/x' x=300 --dtype f16", "overflow", "x*x"),
        ("'x*x/x' x=1e-30", "underflow", "x*x"),
        ("'(x+1e-20)-x' x=1", "f64-cancellation", "x + 1e-20 - x"),
    ],
)
def test_marks(bf16, command, mark, step):
    report = bf16.json("eval", command)
    assert mark in next(s for s in report["steps"] if s["expression"] == step)["marks"]
    assert mark in finding_ids(report)


def test_exact_cancellation_and_healthy_data_show_no_finding(bf16):
    assert finding_ids(bf16.json("eval a*b-c a=2 b=3 c=6")) == []
    for name, seed in (("a", 0), ("b", 1)):
        np.save(f"{name}.npy", normal(5000, seed))
    assert finding_ids(bf16.json("eval a*b+tanh(a) a=a.npy b=b.npy")) == []


def test_a_rounded_factor_suggests_f32(bf16):
    assert "f32(0.1)" in bf16("eval x*0.1 x=all:1:2").words
    assert "rounded-literal" not in finding_ids(bf16.json("eval x*0.5 x=all:1:2"))


def test_casts(bf16):
    values = "a=1.0625 b=1.0625 c=-1.125"
    assert bf16.json("eval f32(a*b+c)", values)["results"]["stepwise"] == 0.00390625
    assert bf16.json("eval bf16(a*b)+c", values)["results"]["fused"] == 0


def test_every_elementwise_op_is_a_function(bf16):
    for name in [*catalogue.OPS, *catalogue.ALIASES]:
        op = catalogue.lookup(name)
        if not op.reduces:
            values = ["0.75", "0.5"][: len(op.inputs)]
            expected = bf16.json("op", name, *values, "--compute fused")["reduced"]["result"]
            assert (
                bf16.json("eval", [f"{name}({', '.join(values)})"])["reduced"]["result"] == expected
            )
            assert bf16.json("op", name, *values, "--steps")["steps"]
    assert (
        bf16.json("eval", ["elu(x, alpha=2) + clip(x, -1, 1)"], "x=-100")["reduced"]["result"] == -3
    )


def test_the_trace_of_the_real_loss_blames_the_log(bf16):
    report = bf16.json("op bce --steps", EXAMPLES / "preds.npy", EXAMPLES / "targets.npy")
    assert report["blame"] == "log1p(-p)"


def test_a_formula_may_begin_with_a_minus(bf16):
    assert bf16.json("eval -x**2 x=-3")["results"]["stepwise"] == -9


def test_a_tower_of_powers_is_just_infinity(bf16):
    assert bf16.json("eval 9**9**9")["results"]["stepwise"] == "inf"


@pytest.mark.parametrize(
    ("formula", "column", "cause"),
    [
        ("1 + x.real", 5, "Attribute access"),
        ("x[0]", 1, "Indexing"),
        ("x + y", 5, "Unknown name 'y'"),
        ("2*expp(x)", 3, "Did you mean exp?"),
        ("__import__('os')", 12, "not a decimal number"),
        ("(lambda: 1)()", 1, "A formula holds"),
        ("x^2", 1, "x**y"),
        ("x +", 4, "not a formula"),
        ("exp(x, 2)", 1, "The call is exp(x)"),
        ("cumsum(x)", 1, "as an op"),
        ("import os", 1, "must end in an expression"),
    ],
)
def test_errors_point_at_the_column(bf16, formula, column, cause):
    first, shown, caret = bf16.error("eval", [formula], "x=1").splitlines()
    assert first.startswith(f"Error: Column {column}: ")
    assert cause in first
    assert (shown, caret) == (f"  {formula}", " " * (column + 1) + "^")


def test_limits(bf16):
    assert "limit" in bf16.error("eval", ["1+" * MAX_LENGTH + "1"])
    for deep in ("x+" * MAX_DEPTH + "x", "-" * 1900 + "x", "(" * 500 + "x" + ")" * 500):
        assert "nested" in bf16.error("eval --", [deep], "x=1")
    assert (
        bf16.json("eval", ["x+" * (MAX_DEPTH - 1) + "x"], "x=1")["reduced"]["result"] == MAX_DEPTH
    )
    doubling = "a0=x;" + "".join(f"a{n + 1}=a{n}+a{n};" for n in range(60)) + "a60"
    assert bf16.json("eval", [doubling], "x=1")["reduced"]["result"] == 2**60


formulas = st.recursive(
    st.sampled_from(["x", "y", "0", "-2", "0.1", "inf"]),
    lambda inner: st.one_of(
        st.builds(
            "({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "**", "<"]), inner
        ),
        st.builds(
            "{}({})".format,
            st.sampled_from(["-", "log", "gelu", "f32", "bf16", "elu", "abs"]),
            inner,
        ),
        st.builds("where({}, {}, {})".format, inner, inner, inner),
    ),
    max_leaves=8,
)


@given(formulas, st.sampled_from(["", "--rounding stochastic", "--compute fused --dtype e4m3"]))
def test_any_formula_runs_and_is_spelled_back(bf16, formula, options):
    parsed = parse(formula)
    assert parse(parsed.spell(parsed.root)).root is parsed.root
    assert bf16("eval", [formula], "x=1.5,0,-inf,nan y=0.3", options).status == 0


@given(st.text("xe1.+-*/()[],;= '\\\n\0é", max_size=20))
def test_any_text_gives_a_result_or_a_clear_error(bf16, text):
    assert bf16("eval --", [text], "x=1").status in (0, 2)


@pytest.mark.parametrize(
    ("words", "step"),
    [
        ("'w - 1e-4*g' w=1 g=0.5", "w - 0.0001*g"),
        ("'g/(sqrt(g*g) + 1e-8)' g=1e-4,5e-5,0.1 --dtype f16", "g*g"),
    ],
)
def test_an_error_that_does_not_reach_the_result_is_not_blamed(bf16, words, step):
    assert bf16.json("eval", words)["blame"] == step


def test_f32_is_no_cure_for_what_overflows_bf16(bf16):
    formula = "eval 'exp(x)/(1 + exp(x))' x=100"
    assert "keep it in f32" not in bf16(formula).words


@pytest.mark.parametrize(
    ("formula", "found"), [("exp(a - b)", "cancellation"), ("f32(exp(a - b))", "input-rounding")]
)
def test_the_advice_reaches_back_to_the_cast_of_the_inputs(bf16, formula, found):
    report = bf16.json("eval", [formula], "a=-12.31 b=-12.28")
    assert finding_ids(report) == [found]
    assert "write f32(a) for a and f32(b) for b" in report["findings"][0]["message"]
    assert bf16.json("eval", ["exp(f32(a) - f32(b))"], "a=-12.31 b=-12.28")["findings"] == []


def test_inputs_that_collide_in_an_f32_part_are_no_underflow(bf16):
    np.save("x.npy", 100 + normal(200, scale=0.05))
    report = bf16.json("eval", ["f32(mean(x*x) - mean(x)**2)"], "x=x.npy")
    assert finding_ids(report) == ["input-rounding"]


def test_a_term_that_f32_absorbs_is_no_underflow(bf16):
    (finding,) = bf16.json("eval", ["f32(log(1 + x*x*1e-3))"], "x=0.003")["findings"]
    assert (finding["id"], "in the f32 formula" in finding["message"]) == ("cancellation", True)
