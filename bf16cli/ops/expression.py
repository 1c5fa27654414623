"""Formulas as graphs of nodes, and their way back to text."""

from collections.abc import Callable, Mapping
from dataclasses import field
from functools import cache

from bf16cli.fast_dataclass import fast_dataclass


@fast_dataclass(eq=False)
class Node:
    """A function applied to `args`, or a leaf: a `name` or a `literal`, spelled `text`."""

    function: str
    args: tuple["Node", ...]
    text: str
    depth: int

    @property
    def is_leaf(self) -> bool:
        return not self.args


@cache
def _interned(function: str, args: tuple[Node, ...], text: str) -> Node:
    return Node(function, args, text, 1 + max((arg.depth for arg in args), default=0))


def apply(function: str, *args: Node) -> Node:
    """Equal parts become one node, so each is computed once and compares by identity."""
    return _interned(function, args, "")


def name(text: str) -> Node:
    return _interned("name", (), text)


def literal(value: float) -> Node:
    return _interned("literal", (), repr(float(value)).removesuffix(".0"))


def walk(root: Node) -> list[Node]:
    """Each node once, operands before their use."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for arg in node.args:
                visit(arg)
            seen[node] = None

    visit(root)
    return list(seen)


def rewritten(root: Node, rule: Callable[[Node], Node]) -> Node:
    """Applies the rule to each node, after its operands have been rewritten."""
    done: dict[Node, Node] = {}
    for node in walk(root):
        operands = (done[arg] for arg in node.args)
        done[node] = rule(node if node.is_leaf else apply(node.function, *operands))
    return done[root]


def substitute(root: Node, replacements: Mapping[Node, Node]) -> Node:
    """Parts are matched as they stand in `root`, and a replacement is left as it is."""
    done = dict(replacements)
    for node in (node for node in walk(root) if node not in replacements):
        done[node] = node if node.is_leaf else apply(node.function, *(done[a] for a in node.args))
    return done[root]


# Each operator's symbol and how tightly it binds.
OPERATORS = {
    "and": (" and ", 0),
    "lt": (" < ", 1),
    "le": (" <= ", 1),
    "gt": (" > ", 1),
    "ge": (" >= ", 1),
    "eq": (" == ", 1),
    "ne": (" != ", 1),
    "add": (" + ", 2),
    "sub": (" - ", 2),
    "mul": ("*", 3),
    "div": ("/", 3),
    "pow": ("**", 5),
}
_COMPARISON, _NEGATION, _POWER, _ATOM = 1, 4, 5, 6


@fast_dataclass
class Formula:
    root: Node
    labels: Mapping[Node, str] = field(default_factory=dict)
    # How many trailing arguments of a call are defaults that the text left out.
    unwritten: Mapping[Node, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [node.text for node in walk(self.root) if node.function == "name"]

    def spell(self, node: Node) -> str:
        """The node as text, in which named parts stand by their names."""
        if node.is_leaf:
            return node.text
        if node.function == "neg":
            return "-" + self._operand(node.args[0], _NEGATION + 1)
        if node.function in OPERATORS and len(node.args) == 2:
            symbol, binding = OPERATORS[node.function]
            # Comparisons and powers do not group from the left.
            left = self._operand(node.args[0], binding + (binding in (_COMPARISON, _POWER)))
            return left + symbol + self._operand(node.args[1], binding + 1)
        written = node.args[: len(node.args) - self.unwritten.get(node, 0)]
        return f"{node.function}({', '.join(self._operand(arg, 0) for arg in written)})"

    def _operand(self, node: Node, needed: int) -> str:
        if node in self.labels:
            return self.labels[node]
        text = self.spell(node)
        is_negation = node.function == "neg" or node.text.startswith("-")
        binding = _NEGATION if is_negation else OPERATORS.get(node.function, ("", _ATOM))[1]
        return text if binding >= needed else f"({text})"
