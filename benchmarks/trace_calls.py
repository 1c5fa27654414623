"""Measures how much longer a script of many model calls takes under `bf16 trace`.

It needs PyTorch and transformers, and downloads a model.
"""

import subprocess
import sys
import time

import torch
import transformers as hf


def generation():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    inputs = hf.AutoTokenizer.from_pretrained(name)("The lighthouse keeper", return_tensors="pt")
    return lambda: model.generate(**inputs, min_new_tokens=64, max_new_tokens=64, do_sample=False)


def training():
    model = hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=2))
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for ids in torch.randint(0, 256, (200, 8, 32)):
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()

    return train


CASES = {"generation": generation, "training": training}


def run(name):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    work = CASES[name]()
    start = time.process_time()
    work()
    print(f"{name}: {time.process_time() - start:.1f} s of CPU time", flush=True)


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    if len(sys.argv) == 2:
        run(sys.argv[1])
    else:
        for case in CASES:
            for command in ([], ["-m", "bf16cli", "trace", "--top", "0"]):
                subprocess.run([sys.executable, *command, __file__, case], check=True)
