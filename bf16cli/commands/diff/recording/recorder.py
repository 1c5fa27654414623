"""Records the model calls of one side. Each is examined first, and then made as it is."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module

from bf16cli.commands.diff import thresholds
from bf16cli.commands.diff.recorded import Call, Output, Recording, Request
from bf16cli.commands.diff.recording.examined_call import (
    ExaminedCall,
    call_name,
    called_function,
    held_tensors,
    named_inputs,
)
from bf16cli.commands.diff.recording.fingerprints import array_of
from bf16cli.commands.diff.recording.graph import Graph
from bf16cli.commands.diff.recording.memory import MemoryGuard, TooLargeError
from bf16cli.commands.diff.recording.recording_run import RecordingRun
from bf16cli.commands.diff.recording.start import Start
from bf16cli.commands.diff.recording.tracing import blame_for
from bf16cli.commands.diff.tolerances import allowed_error, distance, worst_row
from bf16cli.commands.trace.measurement.padding import Padding
from bf16cli.dispatch.private import is_compiled, unintercepted
from bf16cli.dispatch.switches import shadowing_switches
from bf16cli.dispatch.unpacking import NamedOutputs, leaves_by_path, unpacked
from bf16cli.dispatch.unseen_kernels import ExitDetector
from bf16cli.dispatch.values import NARROW, as_real, is_plain
from bf16cli.reporter import Reporter


def _numbers(values: np.ndarray) -> np.ndarray:
    """Integers, booleans or strings as floats that are equal where those are."""
    if values.dtype.kind in "SU":
        hashes = [zlib.crc32(ascii(each).encode()) for each in values.ravel().tolist()]
        values = np.reshape(hashes, values.shape)
    return values.astype(np.float64)


def _arrays(outputs: NamedOutputs) -> dict[str, np.ndarray]:
    floats = {name: array_of(tensor).copy() for name, tensor in outputs.floats.items()}
    return floats | {name: _numbers(values) for name, values in outputs.discrete.items()}


def _by_kind(tensors: Sequence[Tensor]) -> dict[Any, list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.shape, tensor.dtype].append(as_real(tensor.detach()))
    return groups


def _distributions(output: Any) -> list[str]:
    """Two kinds of distribution may have the same parameters."""
    if isinstance(output, torch.distributions.Distribution):
        return [next(k.__name__ for k in type(output).__mro__ if k.__module__.startswith("torch."))]
    parts = list(output.values()) if isinstance(output, Mapping) else output
    is_nested = isinstance(parts, tuple | list)
    return [name for part in parts for name in _distributions(part)] if is_nested else []


def _fused_module(model: Module) -> str | None:
    kinds = torch.nn.MultiheadAttention, torch.nn.TransformerEncoderLayer
    fused = (
        n for n, each in model.named_modules() if isinstance(each, kinds) and not each.training
    )
    return None if any(map(is_compiled, model.modules())) else next(fused, None)


class Recorder:
    def __init__(self, request: Request, has_more_calls: bool = True) -> None:
        self._has_more_calls = has_more_calls
        self.recording, self._request = Recording(wide_dtype=request.wide_dtype), request
        self.graph = Graph(self.recording)
        self.guard = MemoryGuard(self.graph.wide_dtype.itemsize)
        self._start = Start(self.graph, request.other)
        # What the examined run left behind, until the real run has left the same.
        self._left: list[Tensor] = []
        self._is_judged_as_run, self._is_altered, self._traced_error = True, False, 0.0
        # How the script has reordered the sequences of a cache since the last call.
        self.origins: list[int] | None = None
        # Whether some result of an earlier call may have come into a later one without a shadow.
        self.has_lost_shadows = False
        self._padding: Padding | None = None

    def examine(
        self,
        model: Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        method: Any,
        reporter: Reporter,
    ) -> ExaminedCall | None:
        """Runs the call with shadows, and restores all state. Call `note_real` next.

        None if the call cannot be followed.
        """
        recording, start = self.recording, self._start
        start.note_format(model.parameters())
        named = named_inputs(model, args, kwargs, method)
        if recording.fused_module is None:
            recording.fused_module = _fused_module(model)
        with torch.no_grad(), np.errstate(all="ignore"):
            self._padding = Padding(model, called_function(model, method), args, kwargs)
            recording.calls.append(Call(call_name(model, method), start.inputs(named)))
        recording.calls[-1].origins, self.origins = self.origins, None
        self._left, self._is_judged_as_run, self._is_altered = [], True, True
        call: ExaminedCall | None
        try:
            call = ExaminedCall(model, args, kwargs, method)
            with shadowing_switches(call.device.type), np.errstate(all="ignore"):
                self.guard.begin_call([t for _, t in named], list(call.stored.values()))
                start.prepare(call, named)
                self._run(call, method, dict(named), reporter)
        except TooLargeError:
            raise
        except Exception as error:  # If the fault is the model's, its own run is about to show it.
            reason = f"{type(error).__name__}: {error}".partition("\n")[0]
            recording.unshadowed[len(recording.calls) - 1] = reason
            recording.calls[-1].outputs, self.has_lost_shadows, call = [], True, None
        finally:
            start.finish()
        if self._needs_the_tracer():
            blame = blame_for(model, args, kwargs, method, reporter)
            recording.blame = blame or recording.blame
        return call

    def note_real(self, output: Any, held: Callable[[], list[Tensor]] = list) -> None:
        """`held` gives the tensors that the real call has left, for the next one to read."""
        call = self.recording.calls[-1]
        returned = output if isinstance(output, NamedOutputs) else unpacked(output)
        call.caches, call.unreadable = returned.caches, returned.unreadable
        examined = {each.name: each for each in call.outputs}
        call.outputs = []
        for name, real in _arrays(returned).items():
            each, is_discrete = examined.get(name), name in returned.discrete
            if each is None:
                each = Output(name, real, real, real, None, is_discrete, is_coarse=True)
            elif each.real.shape == real.shape and not np.array_equal(each.real, real, True):
                each.real, each.judged = real, real if self._is_judged_as_run else each.judged
                each.has_other_code = self._is_judged_as_run and not self._is_altered
            if self._padding:
                hidden = self._padding.of(name, torch.from_numpy(real))
                each.padding = None if hidden is None else array_of(hidden)
            call.outputs.append(each)
            self.graph.kept_bytes += 3 * real.nbytes
        if self._left:
            with torch.no_grad():
                self._carry_to(held())
        self._left = []

    def drop_call(self) -> None:
        """The real call has raised an error."""
        self.recording.unshadowed.pop(len(self.recording.calls) - 1, None)
        self.recording.calls[-1].outputs, self._left = [], []

    def _run(
        self, call: ExaminedCall, method: Any, named: dict[str, Tensor], reporter: Reporter
    ) -> None:
        recording, graph = self.recording, self.graph
        formats = [call.autocast, *(tensor.dtype for tensor in call.snapshot.inputs)]
        if own := recording.storage.dtype or next(filter(None, map(NARROW.get, formats)), None):
            recording.dtype = own
        elif any(tensor.dtype == torch.float64 for tensor in call.model.parameters()):
            recording.dtype = "f64"
        rounds_steps = self._request.is_reference and not own
        run = RecordingRun(call, graph, self.guard, reporter, rounds_steps)
        run.is_all_data = not any(each.main_inputs for each in recording.calls)
        shadows: dict[str, tuple[np.ndarray, int]] = {}
        first = len(graph.nodes)
        inputs = recording.calls[-1].inputs
        given = {each.name: array_of(as_real(named[each.name])).copy() for each in inputs}

        def on_return(args: Any, kwargs: Any, output: Any) -> None:
            with unintercepted():
                run.notice_kernels()
                for name, leaf in leaves_by_path(output).items():
                    if isinstance(leaf, Tensor) and is_plain(leaf) and leaf.numel():
                        tensor = as_real(leaf.detach())
                        shadows[name] = array_of(graph.wide(tensor)).copy(), run.node_of(tensor)
                        if tensor.dtype in NARROW and recording.dtype == "f32":
                            recording.dtype = NARROW[tensor.dtype]
                now = dict(named_inputs(call.model, args, kwargs, method))
                for each in inputs:
                    left = as_real(now.get(each.name, torch.empty(0)).detach())
                    if not np.array_equal(array_of(left), given[each.name], equal_nan=True):
                        each.left = array_of(graph.wide(left)).copy()
                recording.calls[-1].distributions = _distributions(output)
                if self._has_more_calls:
                    self._left = held_tensors(call.model, args, kwargs, output)

        call.context, call.on_return = ExitDetector(run.on_exit), on_return
        outputs = call.run(run)
        call.writes_state, self._is_altered = run.has_written_protected, run.is_altered
        if call.writes_state and not self._has_more_calls and is_compiled(call.model):
            recording.missed.append("It writes to its state, so it was only run uncompiled.")
        recording.noise_dtype = "bf16" if rounds_steps else recording.dtype
        self._is_judged_as_run = not (rounds_steps or run.has_near_ties or run.has_draws)
        is_in_doubt = self.has_lost_shadows
        # An array or a number has no node, and may come from any of them.
        has_coarse_nodes = run.has_narrow_exits or any(n.is_coarse for n in graph.nodes[first:])
        for name, values in _arrays(outputs).items():
            wide, node = shadows.pop(name, (values, None))
            is_discrete = name in outputs.discrete
            is_coarse = node is None and has_coarse_nodes
            wide = values if is_discrete else wide
            output = Output(name, values, wide, values, node, is_discrete, is_coarse or is_in_doubt)
            if node is not None and graph.nodes[node].is_data:
                output.has_token_rows = bool(graph.nodes[node].token_axes)
            recording.calls[-1].outputs.append(output)
        recording.calls[-1].cached_shapes = {values.shape for values, _ in shadows.values()}

    def _carry_to(self, real: list[Tensor]) -> None:
        """Hands the nodes and shadows of what the examined run left to what the real run left."""
        targets = _by_kind(real)
        for kind, sources in _by_kind(self._left).items():
            if len(sources) == len(targets[kind]):
                for source, target in zip(sources, targets[kind], strict=True):
                    if self.graph.is_computed(source) and source.is_floating_point():
                        self.graph.carry(source, target)
            elif any(map(self.graph.shadows.find, sources)):
                self.has_lost_shadows = True

    def _error(self) -> float:
        """That of an output, or a part of that of its worst row."""
        errors = [0.0]
        for each in self.recording.calls[-1].outputs:
            errors.append(distance(each.judged, each.wide))
            if each.wide.ndim > 1 and not each.is_discrete and each.padding is None:
                narrow, wide = (v.reshape(-1, v.shape[-1]) for v in (each.judged, each.wide))
                row = worst_row(narrow, wide, thresholds.FEW_VALUES)
                errors.append(row / thresholds.ROW_BY_CHANCE)
        return max(errors)

    def _needs_the_tracer(self) -> bool:
        """A later call is traced only if it is far worse than the one that was."""
        request, recording = self._request, self.recording
        if request.noise is None:
            return False
        limit = allowed_error(request.noise, request.noise_dtype, (request.dtype, recording.dtype))
        if (error := self._error()) <= max(limit, 2 * self._traced_error):
            return False
        self._traced_error = error
        return True
