"""The `bf16` process: what must be set before anything else loads."""

import gc
import io
import os
import signal
import sys
import warnings
from types import FrameType


def _unwind(number: int, frame: FrameType | None) -> None:
    """Ends by an exception, so that a half-written temporary file is removed."""
    sys.exit(128 + number)


def main() -> None:
    # Collections during imports cost a fifth of a short run, and the work makes few cycles.
    gc.set_threshold(1_000_000)
    # The engine has threads of its own, and BLAS threads would make sums depend on their count.
    # A traced script would inherit the setting.
    if sys.argv[1:2] != ["trace"]:
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
    signal.signal(signal.SIGTERM, _unwind)
    if os.name == "posix":
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        # Where a parent left it ignored, workers could not be waited for.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        if signal.getsignal(signal.SIGHUP) is signal.SIG_DFL:
            signal.signal(signal.SIGHUP, _unwind)
    # PyTorch warns its own callers of what it loads, and the readers have messages for that.
    warnings.filterwarnings("ignore", module=r"torch\.")
    if not sys.stderr:
        # A traced script inherits the descriptor.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        os.set_inheritable(2, True)
        sys.stderr = os.fdopen(2, "w", errors="replace")
    sys.stdin = sys.stdin or io.TextIOWrapper(io.BytesIO())
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")

    from bf16cli.cli.app import run

    status = run(sys.argv[1:])
    # All is written and closed. Tearing down the interpreter would only take time, and would
    # try again to flush a stdout that has failed.
    os._exit(status)


if __name__ == "__main__":
    main()
