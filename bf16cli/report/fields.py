"""How a record's field appears in JSON."""

from typing import Annotated, TypeAlias, TypeVar

T = TypeVar("T")
# A field that JSON leaves out while it is None.
Omissible: TypeAlias = Annotated[T | None, "omissible"]
# A field that only screens and plots use.
Unlisted: TypeAlias = Annotated[T, "unlisted"]
