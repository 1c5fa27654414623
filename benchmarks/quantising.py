"""Times `trace` in scaled formats beside a forward pass, on a model of transformers that is named
on the command line. The times are CPU times on one thread.
"""

import sys
import time
from functools import partial

import torch
from transformers import AutoModelForCausalLM

import bf16cli


def seconds(work, rounds=3):
    times = []
    for _ in range(rounds):
        started = time.process_time()
        work()
        times.append(time.process_time() - started)
    return min(times)


@torch.no_grad()
def time_trace(name):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    ids = torch.randint(model.config.vocab_size, (1, 256))
    layers = [m for n, m in model.named_modules() if n.endswith("_proj")]
    one_pass, formats = seconds(lambda: model(ids)), ["fp8_row", "nvfp4", "int4_g32"]
    for chosen in (formats[:1], formats):
        casts = seconds(
            lambda c=chosen: [bf16cli.cast(x.weight, f).size for f in c for x in layers], 2
        )
        whole = seconds(partial(bf16cli.trace, model, ids, dtype=chosen), 2)
        passes = (whole - casts) / one_pass / len(chosen)
        print(
            f"{','.join(chosen)}: {passes:.1f} passes a format, and {casts / one_pass:.1f} to cast"
        )


if __name__ == "__main__":
    torch.set_num_threads(1)
    time_trace(sys.argv[1])
