"""Measures what it costs to follow a whole run, as ratios of CPU times.

It needs PyTorch. With `--real` it needs transformers too, and downloads a model.
"""

import sys
from statistics import median
from time import process_time

import torch
from torch import nn

import bf16cli


class Language(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True)
        self.tokens, self.head = nn.Embedding(256, width), nn.Linear(width, 256)
        self.layers = nn.TransformerEncoder(layer, layers)

    def forward(self, ids):
        return self.head(self.layers(self.tokens(ids)))


def trainer(model, shape, is_narrow, logits_of=lambda output: output):
    """A function that makes so many steps, and returns the time of each."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5)

    def train(steps):
        times = []
        for ids in torch.randint(256, (steps, *shape)):
            start = process_time()
            with torch.autocast("cpu", torch.bfloat16, is_narrow):
                logits = logits_of(model(ids))
            nn.functional.cross_entropy(logits.flatten(0, 1).float(), ids.flatten()).backward()
            optimizer.step()
            optimizer.zero_grad()
            times.append(process_time() - start)
        return times

    return train


def measure_training(name, model, shape, steps, **options):
    in_f32, train = (trainer(model, shape, is_narrow, **options) for is_narrow in (False, True))
    few = max(steps // 5, 3)
    f32_step, before = median(in_f32(few)), train(few)
    with bf16cli.watch() as run:
        times = train(steps)
    plain = median(before + train(few))
    examined = [each.step - 1 for each in run.report.history]
    calls = {error.call - 1 for error in run.report.call_errors}
    watched = [time for step, time in enumerate(times) if step not in {*examined, *calls}]
    costs = [times[step] / f32_step for step in examined]
    print(
        f"{name}: a step takes {1e3 * plain:,.1f} ms;"
        f" watching adds {median(watched) / plain - 1:.0%};"
        f" an examined step takes {median(costs):.0f} f32 steps, and at most {max(costs):.0f};"
        f" {steps:,} steps take {sum(times) / steps / plain:.2f} times as long",
        flush=True,
    )


def measure_real():
    import transformers

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def generate():
        start, ids = process_time(), torch.arange(500, 508)[None]
        model.generate(ids, min_new_tokens=256, max_new_tokens=256, do_sample=False)
        return process_time() - start

    plain = generate()
    with bf16cli.watch():
        print(f"SmolLM2-135M: 256 tokens take {generate() / plain:.2f} times as long", flush=True)
    measure_training("SmolLM2-135M", model, (1, 32), 10, logits_of=lambda output: output.logits)


if __name__ == "__main__":
    torch.manual_seed(0)
    torch.set_num_threads(1)
    if "--real" in sys.argv:
        measure_real()
    else:
        measure_training("1 layer of width 32", Language(32, 1), (4, 16), 2000)
        measure_training("2 layers of width 128", Language(128, 2), (8, 64), 500)
