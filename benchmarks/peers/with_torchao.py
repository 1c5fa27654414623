"""What a careful user would write with torchao in place of `bf16 scan` to a scaled format."""

import sys

import torch
from safetensors import safe_open
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

# Of 16 to 2,048 rows at a time, this was the quickest: its temporaries stay in the cache.
ROWS = 64


def mxfp4(rows, largest):
    scales, elements = to_mx(rows, torch.float4_e2m1fn_x2, 32)
    return to_dtype(elements, scales, torch.float4_e2m1fn_x2, 32, torch.float32)


def nvfp4(rows, largest):
    scale = per_tensor_amax_to_scale(largest)
    return NVFP4Tensor.to_nvfp4(rows, per_tensor_scale=scale).dequantize(torch.float32)


@torch.inference_mode()
def scan(cast, path):
    # After one large free, glibc keeps the temporaries' memory and no longer maps it anew.
    torch.empty(30 << 20, dtype=torch.uint8)
    with safe_open(path, "pt") as checkpoint:
        for name in checkpoint.keys():  # noqa: SIM118
            tensor = checkpoint.get_tensor(name)
            largest = tensor.abs().max().float() if cast is nvfp4 else None
            error = signal = underflow = 0
            for part in tensor.split(ROWS):
                wide = part.float()
                rounded = cast(wide, largest)
                error += (rounded - wide).norm().item() ** 2
                signal += wide.norm().item() ** 2
                underflow += torch.count_nonzero((rounded == 0) & (wide != 0)).item()
            print(name, (error / signal) ** 0.5, underflow)


if __name__ == "__main__":
    scan(globals()[sys.argv[1]], sys.argv[2])
