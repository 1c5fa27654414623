"""Flattens nested mappings and lists into leaves with dotted names, such as `layers.0.weight`."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from bf16cli.errors import InputError

MAX_NESTING = 32

# The keys and values of a branch, or None for a leaf.
Children = Iterable[tuple[Any, Any]] | None


def refuse_deep_nesting(depth: int, place: str) -> None:
    if depth > MAX_NESTING:
        raise InputError(f"{place} is nested more than {MAX_NESTING} deep, which is the limit.")


def leaves(
    tree: Any, children_of: Callable[[Any], Children], place: str, path: tuple[str, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Each leaf with its name. `place` is what an error calls the tree."""
    refuse_deep_nesting(len(path), place)
    children = children_of(tree)
    if children is None:
        yield ".".join(path), tree
        return
    for key, child in children:
        yield from leaves(child, children_of, place, (*path, str(key)))
