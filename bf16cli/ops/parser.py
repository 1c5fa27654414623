"""Text to Formula. The text is parsed into a syntax tree and checked; it is never run."""

import ast
import math
from functools import cache, reduce
from typing import NoReturn

from bf16cli.errors import InputError, suggestion
from bf16cli.formats.parsing import try_number
from bf16cli.formats.scalar import keep_side
from bf16cli.ops import catalogue
from bf16cli.ops.expression import Formula, Node, apply, literal, name
from bf16cli.text import counted, joined, printable, quoted

MAX_LENGTH = 2000
MAX_DEPTH = 100

CASTS = ("bf16", "f16", "e4m3", "e5m2", "store")
# Functions that are no op of the catalogue, with their argument counts.
HELPERS = {"where": 3, "f32": 1, "erfc": 1, "ndtr": 1, "finite": 1} | dict.fromkeys(CASTS, 1)
# What all reductions are made of. A block_sum is a sum that JAX accumulates in the format.
ROW_FUNCTIONS = ("sum", "amax", "cumsum", "block_sum")
# These add up a loss's rows: in a wide accumulator, or in the format as PyTorch does.
LOSS_TOTALS = ("total", "cascade")
# The reductions that a formula may hold, each with whether it gives one value for a row.
ROW_CALLS = {"sum": True, "mean": True, "logsumexp": True, "softmax": False, "log_softmax": False}
CONSTANTS = {"pi": math.pi, "inf": math.inf, "nan": math.nan}

_OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.Pow: "pow",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Eq: "eq",
    ast.NotEq: "ne",
}
_REFUSALS: dict[type[ast.AST], str] = {
    ast.Attribute: "Attribute access is not allowed; write exp(x), not torch.exp(x) or x.exp().",
    ast.Subscript: "Indexing is not allowed; formulas work element by element.",
    ast.IfExp: "Write a choice as where(condition, a, b).",
    ast.BitXor: "Write a power as x**y.",
}
_ALLOWED = "A formula holds numbers, names, + - * / **, comparisons and calls."
_TOO_DEEP = f"The formula is nested more than {MAX_DEPTH} deep, which is the limit."


def _pointing(text: str, column: int, problem: str) -> InputError:
    start = max(0, column - 50)
    caret = " " * len(printable(text[start:column])) + "^"
    shown = printable(text[start : start + 74])
    return InputError(f"Column {column + 1}: {problem}", shown, caret)


class _Parser:
    def __init__(self, text: str, known: frozenset[str] | None) -> None:
        self.text = text
        self.known = known
        self.parts: dict[str, Node] = {}
        self.labels: dict[Node, str] = {}
        self.unwritten: dict[Node, int] = {}

    def refuse(self, place: ast.expr | ast.stmt | ast.keyword, problem: str) -> NoReturn:
        column = len(self.text.encode()[: place.col_offset].decode())
        raise _pointing(self.text, column, problem)

    def formula(self, statements: list[ast.stmt]) -> Formula:
        *definitions, last = statements
        for definition in definitions:
            match definition:
                case ast.Assign(targets=[ast.Name(id=label)], value=value):
                    self.parts[label] = self.node(value, 1)
                    if not self.parts[label].is_leaf:
                        self.labels.setdefault(self.parts[label], label)
                case _:
                    self.refuse(definition, "Before a ';' there must be a part: name = formula.")
        if not isinstance(last, ast.Expr):
            self.refuse(last, "The formula must end in an expression.")
        return Formula(self.node(last.value, 1), self.labels, self.unwritten)

    def node(self, tree: ast.expr, depth: int) -> Node:
        if depth > MAX_DEPTH:
            self.refuse(tree, _TOO_DEEP)
        node = self.translate(tree, depth + 1)
        if node.depth > MAX_DEPTH:
            self.refuse(tree, _TOO_DEEP)
        return node

    def translate(self, tree: ast.expr, depth: int) -> Node:
        match tree:
            case ast.Constant():
                written = ast.get_source_segment(self.text, tree) or ""
                if number := try_number(written):
                    return literal(keep_side(number))
                self.refuse(tree, f"{quoted(written)} is not a decimal number.")
            case ast.Name():
                return self.named(tree)
            case ast.UnaryOp(op=ast.UAdd()):
                return self.node(tree.operand, depth)
            case ast.UnaryOp(op=ast.USub()):
                operand = self.node(tree.operand, depth)
                is_number = operand.function == "literal"
                return literal(-float(operand.text)) if is_number else apply("neg", operand)
            case ast.BinOp() if type(tree.op) in _OPERATORS:
                operands = self.node(tree.left, depth), self.node(tree.right, depth)
                return apply(_OPERATORS[type(tree.op)], *operands)
            case ast.Compare() if all(type(op) in _OPERATORS for op in tree.ops):
                terms = [self.node(term, depth) for term in (tree.left, *tree.comparators)]
                tests = map(apply, (_OPERATORS[type(op)] for op in tree.ops), terms, terms[1:])
                return reduce(lambda left, right: apply("and", left, right), tests)
            case ast.Call(func=ast.Name(id=function)):
                return self.call(tree, function, depth)
            case ast.Call():
                self.refuse(tree, _REFUSALS.get(type(tree.func), _ALLOWED))
        kind = type(tree.op) if isinstance(tree, ast.BinOp) else type(tree)
        self.refuse(tree, _REFUSALS.get(kind, _ALLOWED))

    def named(self, tree: ast.Name) -> Node:
        if tree.id in self.parts:
            return self.parts[tree.id]
        if tree.id in CONSTANTS and tree.id not in (self.known or ()):
            return literal(CONSTANTS[tree.id])
        if self.known is not None and tree.id not in self.known:
            self.refuse(tree, f"Unknown name {quoted(tree.id)}. Give it a value: {tree.id}=1.5")
        return name(tree.id)

    def call(self, tree: ast.Call, function: str, depth: int) -> Node:
        args = [self.node(arg, depth) for arg in tree.args]
        if function in (*ROW_FUNCTIONS, "exact") and self.known is None:
            return apply(function, *args)
        if function in HELPERS:
            if len(args) != HELPERS[function] or tree.keywords:
                self.refuse(tree, f"{function} takes {counted(HELPERS[function], 'argument')}.")
            return apply(function, *args)
        op = catalogue.find(function, len(args))
        if op is None:
            advice = suggestion(function, [*catalogue.OPS, *catalogue.ALIASES, *HELPERS])
            self.refuse(tree, f"Unknown function {quoted(function)}.{advice}")
        if op.reduces and op.name not in ROW_CALLS:
            allowed = joined(list(ROW_CALLS))
            self.refuse(tree, f"Use {function} as an op. A formula's reductions are {allowed}.")
        if op.reduces and (len(args) != 1 or tree.keywords):
            self.refuse(tree, f"The call is {function}(x). It works over the last axis.")
        function = op.name if op.reduces else function
        slots = [*(i.name for i in op.inputs), *op.parameters]
        given = dict(zip(slots, args, strict=False))
        for keyword in tree.keywords:
            if not keyword.arg or keyword.arg not in op.parameters or keyword.arg in given:
                self.refuse(keyword, f"The call is {function}({', '.join(slots)}).")
            given[keyword.arg] = self.node(keyword.value, depth)
        if not len(op.inputs) <= len(args) <= len(slots):
            self.refuse(tree, f"The call is {function}({', '.join(slots)}).")
        defaults = {slot: literal(value) for slot, value in op.parameters.items()}
        node = apply(function, *((defaults | given)[slot] for slot in slots))
        self.unwritten[node] = len(slots) - 1 - max(map(slots.index, given))
        return node


@cache
def parse(text: str, known: frozenset[str] | None = None) -> Formula:
    """`known` holds the names that have values; None admits any."""
    if len(text) > MAX_LENGTH:
        raise InputError(f"The formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    text = "".join(" " if c.isspace() else c for c in text.replace("\N{MINUS SIGN}", "-")).strip()
    for column, character in enumerate(text):
        if character in "#\\" or not character.isprintable():
            raise _pointing(text, column, _ALLOWED)
    try:
        statements = ast.parse(text).body
    except SyntaxError as error:
        column = (error.offset or len(text) + 1) - 1
        problem = _TOO_DEEP if "too many" in error.msg else f"This is not a formula: {error.msg}."
        raise _pointing(text, column, problem) from None
    except (RecursionError, MemoryError):
        raise InputError(_TOO_DEEP) from None
    if not statements:
        raise InputError("The formula is empty. Write one such as 'a + b'.")
    return _Parser(text, known).formula(statements)
