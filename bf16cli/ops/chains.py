"""A user's formula as the frameworks run it: op by op, each in the framework's own form."""

from collections.abc import Callable, Iterable, Sequence

from bf16cli.ops import catalogue
from bf16cli.ops.expression import Node, apply, literal, name, rewritten, substitute, walk
from bf16cli.ops.op import Forms
from bf16cli.ops.parser import ROW_CALLS, parse

# Both frameworks take these powers by products, and round each.
_POWERS = {"3": "x*x*x", "4": "square(x*x)", "-2": "1/(x*x)", "-0.5": "1/sqrt(x)"}
OWN_FORMS: dict[str, Callable[[Forms], Sequence[str]]] = {
    "PyTorch": lambda forms: [forms.partly_rounded] if forms.partly_rounded else forms.pytorch,
    "JAX": lambda forms: forms.jax,
}


def has_rows(root: Node) -> bool:
    return any(node.function in ROW_CALLS for node in walk(root))


def gives_one_per_row(root: Node, arrays: Iterable[str]) -> bool:
    """Whether every array is inside a reduction that leaves one value for its row."""
    varying = set(map(name, arrays))
    for node in walk(root):
        if not ROW_CALLS.get(node.function) and varying.intersection(node.args):
            varying.add(node)
    return root not in varying


def _eager(node: Node) -> Node:
    if node.function == "pow" and len(node.args) == 2 and node.args[1].text in _POWERS:
        return substitute(parse(_POWERS[node.args[1].text]).root, {name("x"): node.args[0]})
    if node.function == "div" and node.args[0].function == "literal":
        # PyTorch divides a number by a tensor through the reciprocal.
        return apply("mul", apply("reciprocal", node.args[1]), node.args[0])
    if node.function == "div" and node.args[1].function == "literal":
        # And JAX a tensor by a number.
        return apply("mul", node.args[0], apply("div", literal(1), node.args[1]))
    return node


def written_out(root: Node, choose: Callable[[Forms], Sequence[str]]) -> Node:
    """Replaces each op by the last of its chosen forms, which is the one that rounds most."""

    def rule(node: Node) -> Node:
        op = catalogue.find(node.function, len(node.args))
        forms = choose(op.forward) if op and node.args else ()
        if not op or not forms or any(a.function != "literal" for a in node.args[len(op.inputs) :]):
            return _eager(node)
        slots = map(name, [*(i.name for i in op.inputs), *op.parameters])
        # The user may have an `n` too. A name that has no value stands for the row's length.
        scope = {name("n"): name("@length"), **dict(zip(slots, node.args, strict=True))}
        return substitute(parse(forms[-1]).root, scope)

    return rewritten(root, rule)
