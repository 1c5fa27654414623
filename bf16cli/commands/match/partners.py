"""Says which of the kernel's tensors are which of the reference's, where their names differ."""

from collections.abc import Callable, Mapping

from torch import Tensor

from bf16cli.dispatch.values import have_same_bits

# The name of a tensor that a closure or a global holds, before its number.
CAPTURED = "captured tensor"


def renamed(tensors: Mapping[str, Tensor], names: Mapping[str, str]) -> dict[str, Tensor]:
    """One that has no partner must not take the name of another's."""
    taken = set(names.values())
    return {
        names.get(name) or (f"the kernel's {name}" if name in taken else name): tensor
        for name, tensor in tensors.items()
    }


def of_outputs(own: list[str], wanted: list[str]) -> dict[str, str]:
    """By name, or by their order where one side's are only numbered, as a tuple's are."""
    is_numbered = any(all(name.startswith("output") for name in side) for side in (own, wanted))
    if set(own) != set(wanted) and len(own) == len(wanted) and is_numbered:
        return dict(zip(own, wanted, strict=True))
    return {name: name for name in own if name in wanted}


def of_tensors(own: Mapping[str, Tensor], wanted: Mapping[str, Tensor]) -> dict[str, str]:
    """The reference's name for each of the callee's tensors that has a partner there."""
    tests: list[Callable[[str, str], bool]] = [
        lambda mine, theirs: own[mine] is wanted[theirs],
        lambda mine, theirs: mine == theirs and not mine.startswith(CAPTURED),
        lambda mine, theirs: have_same_values(own[mine], wanted[theirs]),
        lambda mine, theirs: own[mine].requires_grad and wanted[theirs].requires_grad,
    ]
    pairs: dict[str, str] = {}
    for are_partners in tests:
        for mine in [name for name in own if name not in pairs]:
            taken = set(pairs.values())
            free = (n for n in wanted if n not in taken and own[mine].shape == wanted[n].shape)
            if (theirs := next((n for n in free if are_partners(mine, n)), None)) is not None:
                pairs[mine] = theirs
    return pairs


def have_same_values(first: Tensor, second: Tensor) -> bool:
    """In the narrower of their dtypes."""
    narrow, wide = sorted((first, second), key=lambda tensor: tensor.itemsize)
    return narrow.is_complex() == wide.is_complex() and have_same_bits(
        narrow, wide.to(narrow.dtype)
    )
