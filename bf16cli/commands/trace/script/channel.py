"""What passes between the command's process and the script's, as files in a private folder."""

import os
import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any


class Channel:
    """Only this user can write to the folder, so its pickles are our own."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def write(self, name: str, value: Any) -> None:
        """Replaces the file in one step, since the script may be killed at any moment."""
        # The folder is gone if the script has outlived the command.
        with suppress(OSError):
            (new := self._folder / f"{name}.new").write_bytes(pickle.dumps(value))
            os.replace(new, self._folder / name)

    def read(self, name: str) -> Any:
        """None if it was never written."""
        path = self._folder / name
        return pickle.loads(path.read_bytes()) if path.exists() else None

    def note_missed(self, message: str) -> None:
        """Says that a model ran unseen. A forked child of the script may do so too."""
        with suppress(OSError), open(self._folder / "missed", "ab") as file:
            file.write(f"{message}\n".encode())

    def missed(self) -> list[str]:
        path = self._folder / "missed"
        lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
        return list(dict.fromkeys(lines))
