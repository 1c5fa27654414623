"""Traces real models, and measures what a trace costs in f32 forward passes.

It needs PyTorch and transformers, and downloads the models. Name some cases to run only those.
"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import torch
import transformers as hf

import bf16cli
from bf16cli.commands.trace.measurement import memory
from bf16cli.dispatch.runs import NarrowRun

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from commands.trace import planted

TEXT = (
    "The lighthouse keeper climbed the stairs each evening before dusk. He trimmed the wick, wound"
    " the clockwork and wrote the weather in his log. Ships passed far out, and none of their crews"
    " knew his name. In winter the supply boat came once a month, if the sea allowed it, with"
    " flour, lamp oil and letters from his sister in the city. She wrote about trams, theatres"
    " and the price of coal, and asked in every letter when he would come home. He always answered"
    " that the light could not be left, which was true, and that he would think about it in spring,"
    " which was not."
)


def language_model(name, tokens=128, dtype="bf16"):
    ids = hf.AutoTokenizer.from_pretrained(name)(TEXT * 9, return_tensors="pt").input_ids
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return model, {"input_ids": ids[:, :tokens]}, dtype


def t5(name="google/flan-t5-small"):
    tokenize = hf.AutoTokenizer.from_pretrained(name)
    ids = tokenize("summarize: " + TEXT, return_tensors="pt").input_ids
    model = hf.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32)
    return model, {"input_ids": ids, "decoder_input_ids": model._shift_right(ids[:, 2:34])}, "f16"


def encoder(dtype="bf16", name="sentence-transformers/all-MiniLM-L6-v2"):
    inputs = hf.AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt")
    return hf.AutoModel.from_pretrained(name), dict(inputs), dtype


def resnet(name="microsoft/resnet-50"):
    blotches = torch.nn.functional.interpolate(torch.randn(2, 3, 14, 14), 224, mode="bicubic")
    model = hf.AutoModelForImageClassification.from_pretrained(name)
    return model, {"pixel_values": blotches}, "bf16"


def tiny():
    case = planted.cases()["rope_positions"]
    return case.model, {"ids": case.inputs[0]}, "bf16"


CASES = {
    "distilgpt2": lambda: language_model("distilbert/distilgpt2"),
    "distilgpt2-16": lambda: language_model("distilbert/distilgpt2", 16),
    "distilgpt2-f16": lambda: language_model("distilbert/distilgpt2", dtype="f16"),
    "smollm2": lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "smollm2-16": lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct", 16),
    "smollm2-512": lambda: language_model("HuggingFaceTB/SmolLM2-135M-Instruct", 512),
    "flan-t5": t5,
    "minilm": encoder,
    "minilm-f16": lambda: encoder("f16"),
    "resnet-50": resnet,
    "tiny": tiny,
}


def timed(work, *args, **kwargs):
    """Its result, and its CPU time."""
    start = time.process_time()
    return work(*args, **kwargs), time.process_time() - start


def timed_trace(model, inputs, dtype):
    """The report, its CPU time, and the part of that spent in the kernels of the narrow calls.

    Those are timed where they run, since a processor without bf16 arithmetic makes them so slow
    that the noise of a separate timing would hide the rest.
    """
    compute, kernels = NarrowRun.compute, []

    def timed_compute(*args):
        result, seconds = timed(compute, *args)
        kernels.append(seconds)
        return result

    with mock.patch.object(NarrowRun, "compute", timed_compute):
        report, whole = timed(bf16cli.trace, model, (), inputs, dtype=dtype)
    return report, whole, sum(kernels)


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000


@torch.no_grad()
def measure(name):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model, inputs, dtype = CASES[name]()
    forward = min(timed(model, **inputs)[1] for _ in range(5))

    before = peak_megabytes()
    with mock.patch.object(memory, "tape_bytes", wraps=memory.tape_bytes) as estimate:
        report, *first = timed_trace(model, inputs, dtype)
    used = peak_megabytes() - before
    foreseen = memory.tape_bytes(*estimate.call_args.args) / 1e6
    copy = sum(weight.numel() * 2 for weight in model.parameters()) / 1e6

    _, *second = timed_trace(model, inputs, dtype)
    cost = min(whole - narrow for whole, narrow in (first, second))
    print(
        f"{report}\n\n{name}: {cost:.2f} s beside the narrow calls, which is {cost / forward:.1f}"
        f" f32 passes of {forward:.4f} s; {used:,.0f} MB more memory, where {copy:,.0f} MB is the"
        f" narrow copy and {foreseen:,.0f} MB was foreseen\n"
    )


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if len(sys.argv) == 2:
        measure(sys.argv[1])
    else:
        # A process each, for its peak memory.
        for case in sys.argv[1:] or CASES:
            subprocess.run([sys.executable, __file__, case], check=True)
