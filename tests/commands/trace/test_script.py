"""`bf16 trace SCRIPT`, against what `python SCRIPT` does."""

import json
import os
import re
import subprocess
import sys
from textwrap import dedent

import pytest
from support import COMMAND, EXAMPLES, ROOT

pytest.importorskip("torch")

MODEL = """
import torch
from commands.trace import planted
case = planted.cases()["rope_buffer"]
model, (ids,) = case.model, case.inputs
"""


@pytest.fixture
def run(tmp_path):
    def run(source, *words, command=(*COMMAND, "trace"), after=()):
        (tmp_path / "sub").mkdir(exist_ok=True)
        (tmp_path / "sub" / "script.py").write_text("".join(map(dedent, source)))
        paths = os.pathsep.join([str(ROOT), str(ROOT / "tests")])
        return subprocess.run(
            [*command, *words, "sub/script.py", *after],
            cwd=tmp_path,
            env={**os.environ, "PYTHONPATH": paths, "BF16_DEBUG": ""},
            input="typed",
            capture_output=True,
            text=True,
        )

    return run


def test_the_script_runs_and_ends_as_under_python(run, tmp_path):
    source = (
        """
        import atexit, gc, os, pickle, signal, sys
        print("torch" in sys.modules, "numpy" in sys.modules, sys.argv, sys.path, __file__, input())
        print(gc.get_threshold(), os.environ.get("OPENBLAS_NUM_THREADS"), __name__)
        print([signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)])
        class Mine: pass
        atexit.register(lambda: print("at exit", pickle.dumps(Mine())))
        log = open("log.txt", "w")
        """,
        MODEL,
        """
        calls = 0
        def count(*_):
            global calls
            calls += 1
            print("called")
        model.register_forward_hook(count)
        torch.manual_seed(0)
        model.blocks.append(torch.nn.Dropout()).train()
        loss = model.to(torch.bfloat16)(ids).float().square().mean()
        loss.backward()
        print(loss.item(), model.norm.weight.grad.sum().item(), torch.rand(1), calls, file=log)
        sys.exit(3)
        """,
    )
    after = ["--json", "-h", "--", "--top"]
    plain = run(source, command=[sys.executable], after=after)
    logged = (tmp_path / "log.txt").read_text()
    traced = run(source, "--json", after=after)
    assert (plain.returncode, traced.returncode) == (3, 0)
    assert traced.stderr == plain.stdout + (
        "Note: --top, --json went to sub/script.py. Options for trace go before the script.\n"
    )
    assert (tmp_path / "log.txt").read_text() == logged != ""
    report = json.loads(traced.stdout)
    # The f32 values were caught at to().
    assert (report["mode"], report["findings"][0]["id"]) == ("stored", "rounded-buffer")
    assert report["culprit"]["module"] == "blocks.1.attn.rope"
    assert report["findings"][-1]["id"] == "not-examined"


@pytest.mark.parametrize("source", [(MODEL, "model(ids + 999)"), ("def f(:",), ("1 / 0",)])
def test_a_traceback_is_shown_as_it_is(run, source):
    plain, traced = run(source, command=[sys.executable]), run(source)
    assert (traced.returncode, traced.stdout) == (2, "")
    assert traced.stderr.startswith(plain.stderr + "Error: ")


def test_a_later_call_and_max_error(run):
    calls = "step = model.__call__; step(ids[:, :1]); step(ids); step(ids[:, :1])"
    source = MODEL, "torch.nn.MSELoss()(ids / 2, ids / 3);", calls
    traced = run(source, "--call", "2", "--max-error", "0.01")
    assert (traced.returncode, traced.stderr) == (1, "")
    assert "blocks.1.attn.rope is to blame" in traced.stdout
    assert "call 2 of 3" in traced.stdout
    assert "FAIL" in traced.stdout
    assert "made 3 model calls, so there is none for --call 4" in run(source, "--call", "4").stderr


SMALL = """
import torch
from torch import nn
torch.manual_seed(0)
model, x = nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)), torch.randn(16, 32)
"""
# The outer call waits for a model that is not among its submodules.
IN_ANOTHER_THREAD = """
from concurrent.futures import ThreadPoolExecutor
from bf16cli.commands.trace.script import hooks
hooks._WAIT_SECONDS = 0.01
class Outer(nn.Module):
    def forward(self, y): return y + 0 * ThreadPoolExecutor().submit(model, x).result().to(y.dtype)
Outer()(x / 1024)
"""
WITH_METHODS = """
class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model
    def forward(self, x): return self.encode(x) / 1e5
    def encode(self, x): return torch.abs(self.inner(x)) * 1e5
    def score(self, x): return self.inner(x) * 1e5
    def generate(self, x, step): return [step(x) for _ in range(2)]
class Called(nn.Module):
    def __call__(self, x): return x * 1e5
"""
IN_A_CHILD = """
import multiprocessing
child = multiprocessing.get_context("{}").Process(target={})
if __name__ == "__main__":
    child.start()
    child.join()
"""


def reported(traced):
    assert traced.stdout, traced.stderr
    return traced.returncode, json.loads(traced.stdout)


def test_the_worst_call_is_reported(run):
    source = (
        MODEL,
        "model(ids[:, :1]); torch.compile(model, backend='eager')(ids); model(ids[:, :1])",
    )
    status, report = reported(run(source, "--json", "--max-error", "0.01"))
    assert (status, report["call"]["number"]) == (1, 2)
    assert report["calls"] == {"count": 3, "examined": 3}
    assert report["culprit"]["module"].endswith("blocks.1.attn.rope")
    assert "not-examined" not in [finding["id"] for finding in report["findings"]]


def test_an_overflow_in_a_later_call_of_an_f32_script(run):
    source = SMALL, "for step in range(1, 51): model(x * (1e5 if step in (40, 45) else 1))"
    status, report = reported(run(source, "--json", "--dtype", "f16"))
    assert (status, report["call"]["number"], report["error"]["value"]) == (1, 40, "inf")
    assert report["not_finite"] == {"step": None, "call": 40, "in_f32_too": False}
    status, report = reported(run(source, "--json", "--dtype=f16", "--call=2", "--max-error=0.01"))
    assert (status, report["calls"]) == (0, {"count": 50, "examined": 1})


def test_a_growing_error_is_judged_by_its_largest_value(run):
    source = SMALL, "for step in range(60): model[1](x + 1.02**step * 8)"
    _, report = reported(run(source, "--json"))
    (worst,) = report["worst"]
    assert report["error"]["value"] <= worst["value"] <= 1.25 * report["error"]["value"]
    status, report = reported(run(source, "--json", "--max-error", str(worst["value"] * 0.9999)))
    assert (status, report["call"]["number"]) == (1, worst["call"])


def test_a_limit_holds_the_calls_that_have_its_metric(run):
    head = """
    class Head(nn.Module):
        def forward(self, x): return {"logits": x}
    Head()(model(x) / 100)
    """
    status, report = reported(run((SMALL, head), "--json", "--max-error", "kl=1e-4"))
    assert (status, [error["metric"] for error in report["worst"]]) == (0, ["l2", "kl"])


@pytest.mark.parametrize(
    ("rest", "count"),
    [
        ("torch.jit.script(model)(x)", 2),
        ("model.forward(x)", 3),
        ("torch.compile(lambda x: model(x) + 1, backend='eager')(x)", 1),
        ("model(x * torch.nan)", 2),
        ("raise MemoryError", 1),
        (IN_ANOTHER_THREAD, 2),
        (WITH_METHODS + "Coder().score(x)", 2),
        (WITH_METHODS + "coder = Coder(); coder.generate(x, coder.forward)", 3),
        (IN_A_CHILD.format("fork", "lambda: torch.set_num_threads(1) or model(x)"), 1),
        (IN_A_CHILD.format("spawn", "print"), 1),
    ],
)
def test_no_limit_passes_on_what_was_not_examined(run, rest, count):
    status, report = reported(run((SMALL, "model(x);", rest), "--json", "--max-error", "1"))
    assert (status, report["gate"]["passed"], report["calls"]["count"]) == (1, False, count)
    assert [finding["id"] for finding in report["findings"]] == ["not-examined"]


@pytest.mark.parametrize(
    ("rest", "status", "in_f32_too"),
    [
        ("torch.jit.script(model.half())(x.half() * 1e5)", 1, False),
        ("torch.jit.script(model.half())(x.sign().half() * 6e4)", 1, None),
        ("model.half()[0].weight.data /= 0; model(x.half())", 1, None),
        ("x[0] = torch.nan; model(x)", 0, True),
    ],
)
def test_a_nan_passes_only_if_f32_is_known_to_have_it(run, rest, status, in_f32_too):
    traced = reported(run((SMALL, "model(x);", rest), "--json"))
    found = {"step": None, "call": 2, "in_f32_too": in_f32_too}
    assert (traced[0], traced[1]["not_finite"]) == (status, found)


@pytest.mark.parametrize(
    ("call", "name"), [("Coder().encode(x)", "Coder.encode"), ("Called()(x)", "Called")]
)
def test_a_method_that_stands_for_forward_is_examined(run, call, name):
    status, report = reported(run((SMALL, WITH_METHODS, call), "--json", "--dtype", "f16"))
    assert (status, report["model"], report["error"]["value"]) == (1, name, "inf")


def test_a_loop_over_tokens_and_a_data_loader_pass_max_error(run):
    rest = """
    coder = Coder()
    coder.generate(x, coder)
    torch.jit.script(coder)
    torch.fx.symbolic_trace(nn.Sequential(Called()))
    torch.compile(coder, backend="eager", fullgraph=True)(x)
    list(torch.utils.data.DataLoader(x[:2, 0], None, num_workers=1, collate_fn=Called()))
    """
    status, report = reported(run((SMALL, WITH_METHODS, rest), "--json", "--max-error", "0.1"))
    assert (status, report["calls"]) == (0, {"count": 3, "examined": 3})


@pytest.mark.parametrize("before", ["", "model(x)"])
def test_a_call_that_raises_only_in_the_format_fails(run, before):
    rest = """
    class Checked(nn.Module):
        def forward(self, x):
            assert (x * 1e5).isfinite().all()
            return x
    Checked()(x)
    """
    status, report = reported(run((SMALL, before, rest), "--json", "--dtype", "f16"))
    assert (status, report["model"], report["not_finite"]) == (1, "Checked", None)
    assert [finding["id"] for finding in report["findings"]] == ["fails-in-format"]


def test_a_call_too_large_to_explain_is_still_measured(run):
    source = (
        SMALL,
        "from bf16cli.commands.trace import thresholds; thresholds.BYTES_PER_OP = 1e15;"
        " model(x * 1e5)",
    )
    status, report = reported(run(source, "--json", "--dtype", "f16"))
    assert (status, report["findings"][0]["id"], report["modules"]) == (1, "unexplained", [])


def test_training_and_threads_compute_what_they_would_have(run):
    source = (
        SMALL,
        """
        from concurrent.futures import ThreadPoolExecutor
        from torch.utils.checkpoint import checkpoint
        model.extend([nn.BatchNorm1d(32), nn.Dropout()])
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(4):
            with torch.autocast("cpu", enabled=step > 1):
                y = checkpoint(model, x.requires_grad_(), use_reentrant=bool(step % 2))
            y.float().exp().mean().backward()
            optimizer.step()
        print([tensor.tolist() for tensor in model.eval().state_dict().values()], torch.rand(1))
        with ThreadPoolExecutor(4) as pool:
            print([y.sum().item() for y in pool.map(model, x.chunk(8))])
        print(torch.jit.trace(model, x, check_trace=False).inlined_graph.findAllNodes("aten::to"))
        """,
    )
    plain, traced = run(source, command=[sys.executable]), run(source, "--json")
    assert traced.stderr.replace(plain.stderr, "") == plain.stdout != ""
    assert reported(traced)[1]["calls"] == {"count": 12, "examined": 12}


@pytest.mark.parametrize(
    ("call", "command"),
    [("model(ids)", (*COMMAND, "trace")), ("print(bf16cli.trace(model, ids))", [sys.executable])],
)
def test_the_first_trace_leaves_pythons_random_state(run, call, command):
    check = "; print('kept', random.random() == random.Random(0).random())"
    traced = run((MODEL, "import bf16cli, random; random.seed(0);", call, check), command=command)
    assert "kept True" in traced.stdout + traced.stderr


def test_a_compiled_step_computes_what_it_would_have(run):
    rest = """
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    @torch.compile(backend="aot_eager")
    def step():
        model(x).exp().mean().backward()
        optimizer.step()
    step()
    print(model(x).sum().item())
    """
    plain, traced = run((SMALL, rest), command=[sys.executable]), run((SMALL, rest), "--json")
    assert plain.stdout in traced.stderr
    assert {finding["id"] for finding in reported(traced)[1]["findings"]} == {"not-examined"}


def test_verify_runs_the_script_twice_more(run):
    source = """
    from commands.trace import loops
    loops.small_steps_without_an_optimizer()
    print("ran")
    """
    traced = run([source], "--json", "--verify")
    report = reported(traced)[1]
    remedy = report["remedy"]
    assert (traced.stderr, report["verification"]["start_alike"]) == ("ran\n" * 3, True)
    assert remedy["loss_before"] != remedy["loss_after"] != remedy["loss_f32"]
    assert remedy["loss_after"] == pytest.approx(remedy["loss_f32"], rel=1e-3)


def test_verify_does_not_blame_the_seeds_for_a_first_loss_that_the_fault_changes(run):
    source = """
    import torch
    torch.manual_seed(0)
    model = torch.nn.Linear(1, 1).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for x in torch.rand(4, 64, 1) - 0.5:
        guess = model(x.bfloat16()) + 600
        torch.nn.functional.mse_loss(guess, torch.full_like(guess, 600)).backward()
        optimizer.step()
    """
    verification = reported(run([source], "--json", "--verify"))[1]["verification"]
    assert verification["loss"] == 0 < verification["loss_f32"]
    assert verification["start_alike"]


def test_a_script_that_is_interrupted_is_reported_and_not_run_again(run):
    source = """
    import signal
    from commands.trace import loops
    loops.small_steps_without_an_optimizer()
    print("ran")
    signal.default_int_handler(signal.SIGINT, None)
    """
    traced = run([source], "--json", "--verify")
    report = reported(traced)[1]
    assert [finding["id"] for finding in report["findings"]] == ["lost-update", "not-examined"]
    assert (report["steps"]["count"], traced.stderr.count("ran\n")) == (10, 1)


def test_weights_that_changed_after_their_cast_have_no_original(run):
    source = MODEL, "model.bfloat16().norm.weight.data += 1; model(ids)"
    report = json.loads(run(source, "--json").stdout)
    assert report["error"]["value"] < 0.05
    assert (report["findings"][-1]["id"], report["findings"][-1]["count"]) == (
        "cast-not-counted",
        1,
    )


def test_the_example_of_the_manual():
    page = (ROOT / "docs" / "trace.md").read_text(encoding="utf-8")
    command, shown = re.search(r"```text\n\$ bf16 (.*?)\n(.*?)```", page, re.S).groups()
    traced = subprocess.run(
        [*COMMAND, *command.split()],
        cwd=EXAMPLES,
        env={**os.environ, "PYTHONPATH": str(ROOT), "COLUMNS": "80"},
        capture_output=True,
        encoding="utf-8",
    )
    assert (traced.returncode, traced.stderr) == (0, "")
    # The last digits depend on the processor's kernels.
    assert re.sub(r"\.\d+%", "", traced.stdout) == re.sub(r"\.\d+%", "", shown)


def test_other_commands_do_not_load_what_runs_a_script():
    code = "import sys, bf16cli.cli.app as app; app.build(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "bf16cli.cli.trace" in loaded
    assert not {
        "pickle",
        "bf16cli.commands.trace.script.process",
        "bf16cli.commands.trace.record",
    } & set(loaded)


@pytest.mark.parametrize(
    ("after", "noted"),
    [("--dtype f16", ["--dtype"]), ("--max-error=1", ["--max-error"]), ("--top-k 5 --host x", [])],
)
def test_an_option_of_trace_after_the_script_is_noted(run, after, noted):
    traced = run(["raise SystemExit(2)"], after=after.split())
    assert re.findall("Note: (.*) went to sub/script.py", traced.stderr) == noted


def test_a_script_without_a_model(run):
    traced = run(["print(1)"])
    assert (traced.returncode, traced.stdout) == (2, "")
    assert "called no PyTorch model" in traced.stderr


def test_bad_usage_is_refused_before_the_script_runs(bf16, tmp_path):
    (tmp_path / "script.py").write_text("open('ran', 'w')")
    assert "missing.py: No such file" in bf16.error("trace missing.py")
    assert "--call needs" in bf16.error("trace --call 0 script.py")
    assert ".png or .svg" in bf16.error("trace --plot a.txt script.py")
    assert not (tmp_path / "ran").exists()


def test_what_is_no_script_is_named(bf16):
    assert "Leave out python3" in bf16.error("trace python3", EXAMPLES / "rotary.py")
    assert "not a Python script" in bf16.error("trace", EXAMPLES / "tiny.safetensors")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("model.onnx", b"\x08\x09\x12\x07pytorch" + b"\xbe\x3f" * 2000 + b"\0"),
        ("model.onnx", b"\x08\x09\x12\x07pytorch\xbe"),
        ("model.py", b"#" * 2000 + b"\0"),
        ("config.json", b'{"layers": 2}'),
        ("train.ipynb", b'{"cells": [{"source": ["import torch"], "outputs": null}]}'),
        ("train.sh", b"#!/bin/sh\npython train.py --steps 3\n"),
    ],
)
def test_a_file_that_is_no_python_is_refused_before_it_runs(bf16, tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert f"{name} is not a Python script" in bf16.error("trace", name)


WITHOUT_FLOATS = """
class Labeller(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = model
    def forward(self, x): return self.inner(x)
    def encode(self, x): return self.inner(x).argmax(-1)
    def decode(self, ids): return str(ids.tolist())
    def predict(self, x): return self(x).argmax(-1)
labeller = Labeller()
"""


def test_methods_that_only_drive_calls_pass_max_error(run):
    rest = "labeller.decode(labeller.encode(x)); labeller.predict(x)"
    status, report = reported(run((SMALL, WITHOUT_FLOATS, rest), "--json", "--max-error", "0.02"))
    assert (status, report["calls"]) == (0, {"count": 2, "examined": 2})


def test_a_method_without_floats_hides_no_overflow(run):
    source = (SMALL, WITHOUT_FLOATS, "labeller.encode(x * 1e5)")
    status, report = reported(run(source, "--json", "--dtype", "f16"))
    assert (status, report["model"], report["error"]["value"]) == (1, "Sequential", "inf")


@pytest.mark.parametrize(("limit", "expected"), [("0.02", 0), ("0.01", 1)])
def test_mismatches_are_pooled_over_the_calls(run, limit, expected):
    rest = """
    class Whole(nn.Module):
        def forward(self, x): return x, x.long()
    for call in range(10):
        Whole()(torch.tensor([257.0 if call == 3 else 1.0] + [100.0] * 7))
    """
    status, report = reported(run((SMALL, rest), "--json", "--max-error", limit))
    pooled = {"call": 4, "name": "output[1]", "metric": "mismatch", "value": 1 / 80}
    assert (status, report["worst"][-1]) == (expected, pooled)
