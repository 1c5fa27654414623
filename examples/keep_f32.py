"""Applies the remedy of a trace to an f32 model, as `bf16 trace` did when it measured it."""

import copy

import torch


def cast(value, source, target):
    if isinstance(value, dict):
        return type(value)(**{key: cast(item, source, target) for key, item in value.items()})
    if type(value) in (tuple, list):
        return type(value)(cast(item, source, target) for item in value)
    return value.to(target) if torch.is_tensor(value) and value.dtype == source else value


def cast_but_for(model, remedy, dtype=torch.bfloat16):
    """A narrow copy of the model, in which the remedy's modules work in f32."""
    narrow = copy.deepcopy(model).to(dtype)
    for name in remedy.keep_f32:
        # From the f32 model, since float() cannot bring back what the cast rounded away.
        kept = copy.deepcopy(model.get_submodule(name))
        kept.register_forward_pre_hook(
            lambda _, *inputs: cast(inputs, dtype, torch.float32), with_kwargs=True
        )
        if name not in remedy.f32_results:
            kept.register_forward_hook(lambda _, inputs, output: cast(output, torch.float32, dtype))
        narrow.set_submodule(name, kept)
    return narrow
