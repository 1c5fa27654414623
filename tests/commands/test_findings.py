"""The list of findings and causes is complete, and leads to the code that raises each."""

import ast
import inspect
import re

import pytest
from support import ROOT

from bf16cli.commands.check.faults.contraction.table import CONTRACTION_MODELS
from bf16cli.commands.check.faults.formula.table import FORMULA_MODELS
from bf16cli.commands.check.faults.generic.table import GENERIC_MODELS
from bf16cli.commands.op.findings import DETECTORS
from bf16cli.report.ids import Id

pytest.importorskip("torch")

from bf16cli.commands.findings import USES

# A fault model does not name its id. Its row in a table does.
FAULT_MODELS = {(m.id, m.predict) for m in (*GENERIC_MODELS, *FORMULA_MODELS, *CONTRACTION_MODELS)}
LISTED = {(each, code) for each, uses in USES.items() for use in uses for code in use.raised_by}


def ids_named_by(code):
    """The ids in a function or a class, and in the constants of its module that it reads."""
    text = inspect.getsource(code)
    words = set(re.findall(r"\w+", text))
    for node in ast.parse(inspect.getsource(inspect.getmodule(code))).body:
        if isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            text += f" {ast.unparse(node)}" if ast.unparse(target) in words else ""
    return {Id[name] for name in re.findall(r"\bId\.([A-Z0-9_]+)", text)}


def test_every_id_has_an_entry():
    assert set(USES) == set(Id)
    assert all(uses and all(all(use) for use in uses) for uses in USES.values())


def test_each_entry_leads_to_code_that_names_its_id():
    assert [(i, code) for i, code in LISTED - FAULT_MODELS if i not in ids_named_by(code)] == []


def test_every_fault_model_and_detector_is_listed():
    assert FAULT_MODELS | {(detector.id, detector) for detector in DETECTORS} <= LISTED


def test_every_place_that_raises_an_id_is_listed():
    listed = {(each, code.__module__, code.__qualname__.split(".")[0]) for each, code in LISTED}
    raised = {
        (Id[name], ".".join(path.relative_to(ROOT).with_suffix("").parts), node.name)
        for path in (ROOT / "bf16cli").rglob("*.py")
        for node in ast.parse(path.read_text(encoding="utf-8")).body
        if isinstance(node, ast.FunctionDef | ast.ClassDef)
        for name in re.findall(r"\b(?:Finding|Cause)\(Id\.(\w+)", ast.unparse(node))
    }
    assert raised and raised - listed == set()
