"""Runs a script in f32 or with a remedy, and keeps its losses. This is what `verify` starts."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from bf16cli.commands.trace.keeping import compute_in_f32
from bf16cli.commands.trace.measurement.traced_call import unwrapped
from bf16cli.commands.trace.record import RemedyKind
from bf16cli.commands.trace.script.channel import Channel
from bf16cli.commands.trace.script.hooks import ModelCallHooks
from bf16cli.commands.trace.script.step_hooks import StepHooks
from bf16cli.commands.trace.watching.follower import PausableMode
from bf16cli.commands.trace.watching.outcome import RerunRequest
from bf16cli.commands.trace.watching.steps import StepCounter
from bf16cli.commands.trace.watching.survey import not_finite_outputs
from bf16cli.commands.trace.watching.weights import weights_of
from bf16cli.dispatch.op_call import for_wide_input, traits, written_tensors
from bf16cli.dispatch.originals import keeping_originals_of_casts, original_of
from bf16cli.dispatch.repeatable_call import stored_tensors
from bf16cli.dispatch.source import current_line
from bf16cli.dispatch.values import NARROW, all_widened, mapped, tensors_in


class _OtherFormats(PausableMode):
    """Computes in `target` wherever the script would have used one of `replaced`.

    With `lines`, that holds only for their ops, and for any op that then meets two formats.
    """

    def __init__(self, replaced: tuple[Any, ...], target: Any, lines: Any = None) -> None:
        super().__init__()
        self.replaced, self.target, self._lines = replaced, target, lines

    def _changed(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(self.target) if value.dtype in self.replaced else value
        return self.target if isinstance(value, torch.dtype) and value in self.replaced else value

    def intercept(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_view = op.is_view and traits(op).name != "to"
        if not self.is_on or is_view or written_tensors(op, args, kwargs):
            return op(*args, **kwargs)
        if self._lines is None or current_line(stops_at_backward=True) in self._lines:
            args, kwargs = mapped(self._changed, (for_wide_input(op, args), kwargs))
            return op(*args, **kwargs)
        try:
            return op(*args, **kwargs)
        except RuntimeError:
            if len({tensor.dtype for tensor in tensors_in((args, kwargs))}) < 2:
                raise
            args, kwargs = all_widened((args, kwargs), torch.float32)
            return op(*args, **kwargs)


class _Rerun:
    def __init__(self, request: RerunRequest) -> None:
        remedy = self._remedy = request.remedy
        self._request, self.steps = request, StepCounter()
        self._kind = remedy.kind if remedy else None
        self._dtype = next(dtype for dtype, name in NARROW.items() if name == request.dtype)
        self.mode = _OtherFormats(tuple(NARROW), torch.float32)
        if self._kind is RemedyKind.BF16:
            self.mode = _OtherFormats((torch.float16,), torch.bfloat16)
        elif remedy and self._kind is not RemedyKind.F32_WEIGHTS:
            self.mode = _OtherFormats(tuple(NARROW), torch.float32, set(remedy.lines or ()))
        self._converts_weights = remedy is None or self._kind in (
            RemedyKind.BF16,
            RemedyKind.F32_WEIGHTS,
        )
        self._prepared: set[int] = set()

    def _convert(self, tensors: Any) -> None:
        """Weights that came from a file are narrow whatever the mode does."""
        for tensor in tensors:
            if tensor.dtype in self.mode.replaced:
                original, gradient = original_of(tensor), tensor.grad
                tensor.grad, tensor.data = (
                    None,
                    (tensor if original is None else original).to(self.mode.target).data,
                )
                tensor.grad = None if gradient is None else gradient.to(self.mode.target)

    def _prepare(self, model: torch.nn.Module) -> None:
        self._prepared.add(id(model))
        if self._converts_weights:
            self._convert(stored_tensors(model).values())
        elif self._remedy and type(model).__name__ == self._request.model.partition(".")[0]:
            modules = dict(model.named_modules(remove_duplicate=False))
            for name in filter(modules.__contains__, self._remedy.keep_f32):
                self._convert(stored_tensors(modules[name]).values())
                stays_wide = name in self._remedy.f32_results
                compute_in_f32(modules[name], None, None if stays_wide else self._dtype)

    def _inside_models(self) -> Any:
        """With f32 weights, the models run under autocast, and only the rest is widened."""
        return self.mode.paused() if self._kind is RemedyKind.F32_WEIGHTS else nullcontext()

    def is_call(self, model: Any, args: Any, kwargs: Any, method: Any) -> bool:
        return True

    def on_call(
        self, model: Any, args: Any, kwargs: Any, method: Any, run: Callable[[], Any]
    ) -> Any:
        if id(model := unwrapped(model)) not in self._prepared:
            self._prepare(model)
        with self._inside_models(), ExitStack() as contexts:
            weight = next(model.parameters(), None)
            if self._kind is RemedyKind.F32_WEIGHTS and weight is not None:
                contexts.enter_context(torch.autocast(weight.device.type, self._dtype))
            output = run()
        if not_finite_outputs(output):
            self.steps.end_in_nan()
        return output

    def missed(self, message: str) -> None:
        pass

    def on_scale(self, loss: Any) -> None:
        self.steps.note_scaled(loss)

    def on_grad(self, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        return run()

    def on_backward(self, losses: list[Tensor], seeds: Any, run: Callable[[], Any]) -> Any:
        self.steps.add_unfollowed_pass(losses, self._request.passes_in_step)
        with self._inside_models():
            returned = run()
        # A script in f32 has no casts that could outlive an update.
        if self._remedy is None or self._kind is RemedyKind.FRESH_CASTS:
            torch.clear_autocast_cache()
        return returned

    def before_step(self, optimizer: Any, has_closure: bool) -> None:
        if self._converts_weights:
            self._convert(weights_of(optimizer))

    def after_step(self, optimizer: Any, is_skipped: bool) -> None:
        self.steps.add_step(optimizer, is_skipped)


@contextmanager
def rerun_script(channel: Channel) -> Iterator[None]:
    request: RerunRequest = channel.read("request")
    torch.manual_seed(request.seed)
    rerun = _Rerun(request)
    with (
        keeping_originals_of_casts(),
        ModelCallHooks(rerun).installed(),
        StepHooks(rerun).installed(),
    ):
        rerun.mode.turn(True)
        yield
        rerun.mode.turn(False)
        channel.write("outcome", rerun.steps.losses)
