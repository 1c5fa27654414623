"""Ways of writing that lose digits, each with the form that does not."""

from bf16cli.fast_dataclass import fast_dataclass
from bf16cli.ops import catalogue
from bf16cli.ops.expression import Node, apply, name, substitute, walk
from bf16cli.ops.parser import parse

_X = name("x")


@fast_dataclass
class UnstableForm:
    # The ways to write it, in `x`.
    patterns: tuple[str, ...]
    # The same function, written so that it keeps its digits.
    rewrite: str


# Longer patterns come first, because the first that matches wins.
UNSTABLE_FORMS = (
    UnstableForm(("log(1 + exp(x))", "log(exp(x) + 1)", "log1p(exp(x))"), "softplus(x)"),
    UnstableForm(("log(1 - sigmoid(x))", "log1p(-sigmoid(x))"), "log_sigmoid(-x)"),
    UnstableForm(("log(sigmoid(x))", "log(1/(1 + exp(-x)))"), "log_sigmoid(x)"),
    UnstableForm(("1 - sigmoid(x)", "1 - 1/(1 + exp(-x))"), "sigmoid(-x)"),
    UnstableForm(("sigmoid(x) - 1",), "-sigmoid(-x)"),
    UnstableForm(("exp(x)/(1 + exp(x))", "exp(x)/(exp(x) + 1)"), "sigmoid(x)"),
    UnstableForm(("log(1 + x)", "log(x + 1)"), "log1p(x)"),
    UnstableForm(("log(1 - x)",), "log1p(-x)"),
    UnstableForm(("exp(x) - 1", "-1 + exp(x)"), "expm1(x)"),
    UnstableForm(("1 - exp(x)",), "-expm1(x)"),
    UnstableForm(("1 + erf(x)", "erf(x) + 1"), "erfc(-x)"),
    UnstableForm(("1 - erf(x)",), "erfc(x)"),
    UnstableForm(("1 + tanh(x)", "tanh(x) + 1"), "2*sigmoid(2*x)"),
    UnstableForm(("1 - tanh(x)",), "2*sigmoid(-2*x)"),
    UnstableForm(("1 - tanh(x)**2", "1 - tanh(x)*tanh(x)"), "4*sigmoid(2*x)*sigmoid(-2*x)"),
    UnstableForm(("1 - cos(x)",), "2*square(sin(x/2))"),
    UnstableForm(("log(softmax(x))", "log(exp(x)/sum(exp(x)))"), "log_softmax(x)"),
    UnstableForm(("log(sum(exp(x)))",), "logsumexp(x)"),
    UnstableForm(("exp(x)/sum(exp(x))",), "softmax(x)"),
)


def _function(node: Node) -> str:
    return catalogue.ALIASES.get(node.function, (node.function,))[0]


def _matches(pattern: Node, node: Node, bound: dict[Node, Node]) -> bool:
    if pattern is _X:
        return bound.setdefault(_X, node) is node
    if pattern.is_leaf or _function(pattern) != _function(node):
        return pattern is node
    return all(_matches(*pair, bound) for pair in zip(pattern.args, node.args, strict=True))


def find_rewrite(node: Node) -> tuple[str, Node] | None:
    """If the node is an unstable form, its rewrite and what `x` stands for in that."""
    for form in UNSTABLE_FORMS:
        for pattern in form.patterns:
            bound: dict[Node, Node] = {}
            if _matches(parse(pattern).root, node, bound):
                return form.rewrite, bound[_X]
    return None


def rewritten_with(rewrite: str, argument: Node) -> Node:
    return substitute(parse(rewrite).root, {_X: argument})


def accurate_nodes(root: Node) -> dict[Node, Node]:
    """For each node, the same value with every unstable form rewritten."""
    accurate: dict[Node, Node] = {}
    for node in walk(root):
        if found := find_rewrite(node):
            rewrite, argument = found
            accurate[node] = rewritten_with(rewrite, accurate[argument])
        elif node.is_leaf:
            accurate[node] = node
        else:
            accurate[node] = apply(node.function, *(accurate[arg] for arg in node.args))
    return accurate
