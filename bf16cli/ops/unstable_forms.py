"""Ways of writing that lose digits, each with the form that does not."""

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.ops import catalogue
from bf16cli.ops.expression import Node, apply, name, substitute, walk
from bf16cli.ops.parser import parse

_X = name("x")


@fast_dataclass
class Trap:
    patterns: tuple[str, ...]
    cure: str


# Longer patterns come first, because the first that matches wins.
TRAPS = (
    Trap(("log(1 + exp(x))", "log(exp(x) + 1)", "log1p(exp(x))"), "softplus(x)"),
    Trap(("log(1 - sigmoid(x))", "log1p(-sigmoid(x))"), "log_sigmoid(-x)"),
    Trap(("log(sigmoid(x))", "log(1/(1 + exp(-x)))"), "log_sigmoid(x)"),
    Trap(("1 - sigmoid(x)", "1 - 1/(1 + exp(-x))"), "sigmoid(-x)"),
    Trap(("sigmoid(x) - 1",), "-sigmoid(-x)"),
    Trap(("exp(x)/(1 + exp(x))", "exp(x)/(exp(x) + 1)"), "sigmoid(x)"),
    Trap(("log(1 + x)", "log(x + 1)"), "log1p(x)"),
    Trap(("log(1 - x)",), "log1p(-x)"),
    Trap(("exp(x) - 1", "-1 + exp(x)"), "expm1(x)"),
    Trap(("1 - exp(x)",), "-expm1(x)"),
    Trap(("1 + erf(x)", "erf(x) + 1"), "erfc(-x)"),
    Trap(("1 - erf(x)",), "erfc(x)"),
    Trap(("1 + tanh(x)", "tanh(x) + 1"), "2*sigmoid(2*x)"),
    Trap(("1 - tanh(x)",), "2*sigmoid(-2*x)"),
    Trap(("1 - tanh(x)**2", "1 - tanh(x)*tanh(x)"), "4*sigmoid(2*x)*sigmoid(-2*x)"),
    Trap(("1 - cos(x)",), "2*square(sin(x/2))"),
    Trap(("log(softmax(x))", "log(exp(x)/sum(exp(x)))"), "log_softmax(x)"),
    Trap(("log(sum(exp(x)))",), "logsumexp(x)"),
    Trap(("exp(x)/sum(exp(x))",), "softmax(x)"),
)


def _function(node: Node) -> str:
    return catalogue.ALIASES.get(node.function, (node.function,))[0]


def _matches(pattern: Node, node: Node, bound: dict[Node, Node]) -> bool:
    if pattern is _X:
        return bound.setdefault(_X, node) is node
    if pattern.is_leaf or _function(pattern) != _function(node):
        return pattern is node
    return all(_matches(*pair, bound) for pair in zip(pattern.args, node.args, strict=True))


def find_trap(node: Node) -> tuple[str, Node] | None:
    """The cure for the trap at this node, and what its `x` stands for."""
    for trap in TRAPS:
        for pattern in trap.patterns:
            bound: dict[Node, Node] = {}
            if _matches(parse(pattern).root, node, bound):
                return trap.cure, bound[_X]
    return None


def cured(cure: str, argument: Node) -> Node:
    return substitute(parse(cure).root, {_X: argument})


def accurate_nodes(root: Node) -> dict[Node, Node]:
    """For each node, the same value with every known trap in its accurate form."""
    accurate: dict[Node, Node] = {}
    for node in walk(root):
        if trap := find_trap(node):
            accurate[node] = cured(trap[0], accurate[trap[1]])
        elif node.is_leaf:
            accurate[node] = node
        else:
            accurate[node] = apply(node.function, *(accurate[arg] for arg in node.args))
    return accurate
