"""Follows the input's tokens through ops. A mask of padding speaks only of rows that are tokens."""

from collections.abc import Container, Sequence

from torch import Tensor

from bf16cli.commands.diff.recorded import Node, TokenAxes

_PRODUCTS = ("mm", "bmm", "addmm", "baddbmm")


def after_op(node: Node, operands: Sequence[Node]) -> TokenAxes:
    """`node` has the axes of all its operands so far."""
    if node.location.op in _PRODUCTS:
        *added, left, right = (each.token_axes for each in operands)
        kept = (left & TokenAxes.ROWS) | (right & TokenAxes.COLUMNS)
        return kept | added[0] if added else kept
    if "scaled_dot_product" in node.location.op:
        return operands[0].token_axes
    return node.token_axes


def after_view(node: Node, source: Tensor, view: Tensor, lengths: Container[int]) -> TokenAxes:
    """For a view that has another last axis than its source."""
    axes = node.token_axes
    if node.location.op not in ("t", "transpose", "permute") or view.shape[-1] == 1:
        return axes | TokenAxes.ROWS if axes else axes
    is_turned = source.shape[-1] > 1 and view.shape[-1] in lengths and TokenAxes.ROWS in axes
    has_rows = TokenAxes.COLUMNS in axes or (TokenAxes.ROWS in axes and not is_turned)
    rows = TokenAxes.ROWS if has_rows else TokenAxes.NONE
    return rows | TokenAxes.COLUMNS if is_turned else rows
