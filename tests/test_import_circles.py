"""No module imports itself by way of others, even lazily or only for its types."""

import ast
from graphlib import CycleError, TopologicalSorter

import pytest
from support import ROOT


def imports_under(root, package):
    """The modules that each module imports, anywhere in its text."""
    paths = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (root / package).rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                yield from (name if name in paths else node.module for name in names)

    return {name: set(imported(path)) & set(paths) for name, path in paths.items()}


def test_there_is_no_import_circle():
    graph = imports_under(ROOT, "bf16cli")
    assert "bf16cli.errors" in set().union(*graph.values())
    TopologicalSorter(graph).prepare()


def test_a_circle_through_a_lazy_import_is_found(tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "a.py").write_text("from package import b")
    (tmp_path / "package" / "b.py").write_text("def f():\n    from package.a import x")
    with pytest.raises(CycleError):
        TopologicalSorter(imports_under(tmp_path, "package")).prepare()
