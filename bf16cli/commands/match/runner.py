"""Runs the reference under a dispatch mode, and refuses one that such a mode cannot follow."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bf16cli.commands.match.callee import Callee
from bf16cli.commands.match.calling import call
from bf16cli.commands.match.results import ByResult, Results
from bf16cli.dispatch.private import uncompiled
from bf16cli.dispatch.runs import NarrowRun, Run
from bf16cli.dispatch.shadow_only_run import NoWideKernelError, ShadowOnlyRun
from bf16cli.dispatch.snapshot import Snapshot
from bf16cli.dispatch.surveyed_run import (
    LeavesPyTorchError,
    RandomDrawError,
    StayInPyTorch,
    SurveyedRun,
)
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.values import as_real
from bf16cli.errors import InputError

_RANDOM = (
    "The reference draws random numbers ({}), so no kernel can be held to it. Draw them outside,"
    " and pass them to both sides as an input, or call eval() on a module."
)
_NOT_IN_F64 = (
    "The reference cannot run in f64: {}. Write that step in plain PyTorch ops, or judge the"
    " kernel's output against a stored one with `compare`."
)
_HIDDEN_STATE = (
    "The reference changes a tensor that is neither an input nor part of a module, so that change"
    " cannot be judged. Pass the tensor to both sides as an input."
)


class Runner:
    """Whatever state a run changes is put back. The caller's autocast stays on."""

    def __init__(self, reference: Callee, tensors: Sequence[Tensor]) -> None:
        """`tensors` are all that the reference is given or holds. They say where it runs."""
        self._reference, self._snapshot = reference, Snapshot(reference.function, [])
        self._device_type = next((t.device.type for t in tensors if not t.is_cpu), "cpu")
        # Apple's GPUs have no f64, so wide runs move to the CPU.
        self._wide_device = torch.device("cpu") if self._device_type == "mps" else None

    def exact(self, survey: SurveyedRun, inputs: Mapping[str, Any]) -> tuple[Results, ByResult]:
        """The first run: its results in the reference's own dtypes, and their values in f64."""
        try:
            with self._isolated(survey):
                before = _python_random_state()
                results = self._call(inputs, None, [StayInPyTorch(), survey], self._wide_device)
                exact = _wide_values(survey, results)
                if _python_random_state() != before:
                    raise RandomDrawError("from Python or NumPy")
                if survey.has_written_protected:
                    raise InputError(_HIDDEN_STATE)
        except RandomDrawError as error:
            raise InputError(_RANDOM.format(error)) from None
        except NoWideKernelError as error:
            raise InputError(_NOT_IN_F64.format(f"{error} does not take it")) from None
        except LeavesPyTorchError as error:
            raise InputError(_NOT_IN_F64.format(f"it reads a tensor with {error}()")) from None
        # Without their graph, which holds every saved tensor.
        results.tensors = {key: tensor.detach() for key, tensor in results.tensors.items()}
        return results, exact

    def wide(self, mode: ShadowOnlyRun, inputs: Mapping[str, Any], first: Results) -> ByResult:
        """The wide values of a later run, whose mode adds noise or alters an op."""
        with self._isolated(mode):
            return _wide_values(mode, self._call(inputs, first, [mode], self._wide_device))

    def as_written(self, inputs: Mapping[str, Any], first: Results) -> Results:
        """A run in the dtypes that the reference asks for."""
        mode = NarrowRun(follows_modules=False)
        with self._isolated(mode):
            return self._call(inputs, first, [mode], None)

    def _call(
        self, inputs: Mapping[str, Any], first: Results | None, modes: Sequence[Any], device: Any
    ) -> Results:
        results: Results = uncompiled(lambda: call(self._reference, inputs, first, modes, device))
        return results

    @contextmanager
    def _isolated(self, mode: Run) -> Iterator[None]:
        kind, has_gradients = self._device_type, torch.is_grad_enabled()
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        with (
            shadowing_switches(kind),
            self._snapshot.using({id(tensor): tensor for tensor in self._snapshot.state}),
            torch.set_grad_enabled(has_gradients),
            torch.autocast(kind, autocast, autocast is not None, cache_enabled=False),
            # The fused kernels of attention and of oneDNN take no f64, and hide their steps.
            sdpa_kernel(SDPBackend.MATH),
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        ):
            mode.protect([*self._snapshot.state, *self._snapshot.others])
            try:
                yield
            finally:
                mode.undo_writes()


def _wide_values(mode: ShadowOnlyRun, results: Results) -> ByResult:
    return {key: as_real(mode.values_of(t.detach())).cpu() for key, t in results.tensors.items()}


def _python_random_state() -> Any:
    _, keys, *rest = np.random.get_state()
    return random.getstate(), np.asarray(keys).tobytes(), rest
