"""Chooses the format in which an output is judged, when the user names none."""

from bf16cli.errors import InputError
from bf16cli.formats.elements import BF16, F32, Format
from bf16cli.tensors.tensor import Tensor


def format_of_output(got: Tensor) -> Format | None:
    """The output's own format, or None if that is too wide to be judged.

    NumPy and text have no bf16, so wider values there stand for bf16 if bf16 holds them all.
    """
    if got.narrow_format:
        return got.narrow_format
    if got.element.name == "text":
        return BF16
    if got.element.is_float and got.lacks_bf16 and got.is_exact_in(BF16):
        return BF16
    return None if got.element.name == "f64" else F32


def require_format(got: Tensor, other_way: str = "") -> None:
    """Refuses an output that has no format to be judged in. `other_way` ends the message."""
    if format_of_output(got) is None:
        raise InputError(
            f"{got.label} is f64, and no format wider than f32 can be judged. If its values are"
            f' those of a narrower format, name that, as in `dtype="f32"`.{other_way}'
        )


def stored_as(got: Tensor, fmt: Format | None) -> str | None:
    """What the output is stored as, if it is judged as bf16 only because its values fit."""
    is_guess = fmt is BF16 and not got.narrow_format
    return ("text" if got.is_literal else got.element.name) if is_guess else None
