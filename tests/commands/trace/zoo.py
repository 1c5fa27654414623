"""Small seeded models of many kinds: faulty ones with the culprit module, and clean ones."""

import math

import torch
import torch.nn.functional as F
from commands.trace.planted import Case
from torch import nn

BF16, F16 = torch.bfloat16, torch.float16


class Apply(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, values in buffers.items():
            self.register_buffer(name, values)

    def forward(self, x):
        return self.function(x, *self.buffers())


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        y += x
        return y.relu_()


def conv(inputs=16, outputs=16, **options):
    return nn.Conv2d(inputs, outputs, 3, padding=1, **options)


def calibrated(model, x):
    """With the running statistics of this batch, as training would leave them."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(x)
    return model.eval()


def convnet(middle=None, pool=None):
    def block():
        return Residual(conv(), nn.BatchNorm2d(16), nn.ReLU(True), conv(), nn.BatchNorm2d(16))

    layers = [conv(3), nn.MaxPool2d(2), block(), middle or nn.Identity(), block()]
    model = nn.Sequential(*layers, pool or nn.AvgPool2d(4), nn.Flatten(), nn.LazyLinear(32))
    x = torch.randn(8, 3, 32, 32)
    return calibrated(model, x), (x,)


def mlp(middle, width=64):
    layers = [nn.Linear(32, width), nn.GELU(), nn.Linear(width, width), middle]
    model = nn.Sequential(*layers, nn.Linear(width, width), nn.Tanh(), nn.Linear(width, 32))
    return model.eval(), (torch.randn(4, 48, 32),)


def _one_pass_instance_norm(x):
    x = x + 12
    mean = x.mean((2, 3), keepdim=True)
    return (x - mean) / ((x * x).mean((2, 3), keepdim=True) - mean * mean).abs().add(1e-3).sqrt()


def _box_blur_by_integral_image(x):
    table = F.pad(x.cumsum(2).cumsum(3), (2, 0, 2, 0))
    return (
        table[..., 2:, 2:] - table[..., :-2, 2:] - table[..., 2:, :-2] + table[..., :-2, :-2]
    ) / 4


def _pool_by_loop(x):
    total = torch.zeros_like(x[..., 0, 0])
    for pixel in x.flatten(2).unbind(2):
        total = total + pixel
    return total / 256


def _warp_by_coordinates(x):
    steps = torch.arange(1000, 1016, dtype=x.dtype)
    return x + torch.sin(steps)[:, None] * torch.cos(steps)


def _distances_by_expansion(x):
    x = x + 4
    squares = x.square().sum(-1, keepdim=True)
    return torch.exp(-(squares + squares.mT - 2 * x @ x.mT).abs()) @ (x - 4)


def _moving_average(x):
    state, states = torch.ones_like(x[:, 0]), []
    for step in x.unbind(1):
        state = state * 0.998 + step * 0.002
        states.append(state)
    return torch.stack(states, 1)


def _softmax_without_shift(x):
    weights = (x * 30).exp()
    return weights / weights.sum(-1, keepdim=True)


def _rms_norm_of_large(x):
    x = x * 600
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True))


def _rms_norm_of_small(x):
    x = x * 1e-3
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + 1e-12)


def _rotary_in_complex(x, turns):
    angles = torch.arange(x.shape[1])[:, None] * 50 * turns.float()
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.polar(angles * 0 + 1, angles)).flatten(-2).to(x.dtype)


def _shifted_batch_norm():
    layers = nn.Sequential(conv(), nn.BatchNorm2d(16))
    layers[0].bias.data += 30
    return layers


def _sharp_head():
    model, inputs = mlp(nn.Identity())
    model[6].bias.data += 100
    return Named(model), inputs


class Named(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body = body

    def forward(self, x):
        return {"hidden": x * 2, "logits": self.body(x)}


class OnePassGroupNorm(nn.Module):
    def forward(self, x):
        groups = x.unflatten(1, (4, -1)).flatten(2) + 3
        mean, squares = groups.mean(-1, keepdim=True), groups.square().mean(-1, keepdim=True)
        return ((groups - mean) * (squares - mean**2).rsqrt()).view_as(x)


def _in_every_layer():
    layers = [nn.Sequential(conv(), OnePassGroupNorm(), nn.SiLU()) for _ in range(4)]
    return nn.Sequential(nn.Sequential(*layers), conv()), (torch.randn(8, 16, 12, 12),)


def _conv_by_taps(x, kernel):
    patches, y = F.unfold(x, 3, padding=1), 0
    for tap in range(kernel.shape[1]):
        y = y + kernel[:, tap, None] * patches[:, None, tap]
    return y.view_as(x)


def _resample(x):
    line = (torch.arange(16, dtype=x.dtype) + 300.3) / 8 - 38.5
    grid = torch.stack(torch.meshgrid(line, line, indexing="xy"), -1)
    return F.grid_sample(x, grid.expand(len(x), -1, -1, -1), align_corners=False)


def _drop_low_bits(x):
    wide = x.float() * 1.1
    if x.dtype != BF16:
        return wide
    return (wide.view(torch.int32) >> 16).to(torch.int16).view(BF16)


def _attention_with_offset(x):
    return (x @ x.mT * 4 + 200).softmax(-1) @ x * 4


def _count_by_scatter(x):
    counts = x.new_zeros(64)
    for _ in range(400):
        counts += 1
    return x * counts / 100


def _used_twice():
    shared = Apply(lambda x: (x + 100) - 100)
    model = nn.Sequential(nn.Linear(64, 64), shared, nn.Linear(64, 64), shared)
    return model, (torch.randn(64, 64),)


def _offset_before_norm():
    layers = nn.Linear(64, 64), Apply(lambda x: x + 100), nn.LayerNorm(64), nn.Linear(64, 64)
    return nn.Sequential(*layers), (torch.randn(64, 64),)


def _turned(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


# Each has its builder, its format, and the module in or under which the fault lies.
FAULTY = {
    "instance_norm": (lambda: convnet(Apply(_one_pass_instance_norm)), BF16, "3"),
    "integral_image": (lambda: convnet(Apply(_box_blur_by_integral_image)), BF16, "3"),
    "pool_by_loop": (lambda: convnet(pool=Apply(_pool_by_loop)), BF16, "5"),
    "coordinates": (lambda: convnet(Apply(_warp_by_coordinates)), BF16, "3"),
    "batch_norm_offset": (lambda: convnet(_shifted_batch_norm()), BF16, "3"),
    "pool_overflow": (
        lambda: convnet(pool=Apply(lambda x: (x * 400).sum((2, 3)) / 102400)),
        F16,
        "5",
    ),
    "hidden_overflow": (lambda: mlp(Apply(_rms_norm_of_large)), F16, "3"),
    "underflow": (lambda: mlp(Apply(_rms_norm_of_small)), F16, "3"),
    "softmax_overflow": (lambda: mlp(Apply(_softmax_without_shift)), F16, "3"),
    "log_of_saturated": (lambda: mlp(Apply(lambda x: (1 - (x * 12).sigmoid()).log())), BF16, "3"),
    "exp_minus_one": (lambda: mlp(Apply(lambda x: ((x / 30).exp() - 1) * 100)), BF16, "3"),
    "distances": (lambda: mlp(Apply(_distances_by_expansion)), BF16, "3"),
    "moving_average": (lambda: mlp(Apply(_moving_average)), BF16, "3"),
    "decay_buffer": (
        lambda: mlp(Apply(lambda x, d: x * 4 * d**200, d=1 - torch.rand(64) / 200)),
        BF16,
        "3",
    ),
    "complex_rotary": (lambda: mlp(Apply(_rotary_in_complex, turns=torch.rand(32))), BF16, "3"),
    "dtype_epsilon": (
        lambda: mlp(Apply(lambda x: x / (x.square().mean() + torch.finfo(x.dtype).eps))),
        BF16,
        "3",
    ),
    "fraction": (lambda: mlp(Apply(lambda x: (x * 40 + 20).frac())), BF16, "3"),
    "in_every_layer": (_in_every_layer, BF16, "0"),
    "conv_by_taps": (lambda: convnet(Apply(_conv_by_taps, k=torch.rand(16, 144) / 40)), BF16, "3"),
    "resampling": (lambda: convnet(Apply(_resample)), BF16, "3"),
    "shifted_bits": (lambda: convnet(Apply(_drop_low_bits)), BF16, "3"),
    "power_pool": (
        lambda: convnet(pool=Apply(lambda x: (x * 9).pow(4).mean((2, 3)) ** 0.25)),
        F16,
        "5",
    ),
    "pixel_means": (
        lambda: convnet(Apply(lambda x, m: x + 120 - m, m=torch.rand(16, 1, 1) + 120)),
        BF16,
        "3",
    ),
    "score_offset": (lambda: mlp(Apply(_attention_with_offset)), BF16, "3"),
    "stalled_count": (lambda: mlp(Apply(_count_by_scatter)), BF16, "3"),
    "zero_by_zero": (lambda: mlp(Apply(lambda x: x.relu() / (x.relu() + 1e-9) * x)), F16, "3"),
    "hidden_f16_cast": (
        lambda: mlp(Apply(lambda x: (x * 4e5).half().to(x.dtype) / 4e5)),
        BF16,
        "3",
    ),
    "logit_offset": (_sharp_head, BF16, "body.6"),
    "used_twice": (_used_twice, BF16, "1"),
    "offset_before_norm": (_offset_before_norm, BF16, "1"),
    "complex_buffer": (lambda: mlp(Apply(_turned, turns=(torch.arange(32) * 1j).exp())), BF16, "3"),
}


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.cell, self.head = kind(16, 32, 2, batch_first=True), nn.Linear(32, 8)

    def forward(self, x):
        return self.head(self.cell(x)[0])


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(conv(3), nn.GroupNorm(4, 16), nn.SiLU())
        self.middle = nn.Sequential(conv(stride=2), nn.InstanceNorm2d(16), nn.LeakyReLU())
        self.up, self.last = nn.ConvTranspose2d(16, 16, 2, 2), conv(48, 3)

    def forward(self, x):
        x = self.down(x)
        low = self.middle(x)
        smooth = F.interpolate(low, scale_factor=2, mode="bilinear")
        return self.last(torch.cat([x, self.up(low), smooth], 1))


class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.message, self.update = nn.Linear(16, 16), nn.GRUCell(16, 16)

    def forward(self, x, edges):
        messages = torch.zeros_like(x).index_add_(0, edges[0], self.message(x)[edges[1]])
        return self.update(messages, x)


class Decoder(nn.Module):
    """With grouped heads, and a cache that is written in place."""

    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(50, 32), nn.RMSNorm(32)
        self.qkv, self.head = nn.Linear(32, 64), nn.Linear(32, 50)

    def forward(self, ids, cache=None):
        x = self.embed(ids)
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (8, 8)).transpose(1, 2).split([4, 2, 2], 1)
        if cache is not None:
            start, cache.length = cache.length, cache.length + ids.shape[1]
            cache.values[:, :, :, start : cache.length] = torch.stack([k, v])
            k, v = cache.values[:, :, :, : cache.length]
        y = F.scaled_dot_product_attention(q, k, v, is_causal=ids.shape[1] > 1, enable_gqa=True)
        return self.head(x + y.transpose(1, 2).flatten(2))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(64, 8)
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(8))

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).topk(2)
        mixed = torch.zeros_like(tokens)
        for number, expert in enumerate(self.experts):
            rows, ranks = torch.where(chosen == number)
            mixed.index_add_(0, rows, expert(tokens[rows]) * weights[rows, ranks, None] * 16)
        return mixed.view_as(x)


def _encoder(is_training=False):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.TransformerEncoder(layer, 3).train(is_training), (torch.randn(2, 24, 32),)


def _training_convnet():
    model, inputs = convnet(nn.Dropout2d(0.2))
    return model.train(), inputs


def _deep_mlp(depth=12):
    layers = [
        layer for _ in range(depth) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.ReLU())
    ]
    return nn.Sequential(*layers), (torch.randn(32, 64),)


def _deep_convnet():
    layers = [layer for _ in range(10) for layer in (conv(), nn.BatchNorm2d(16), nn.ReLU())]
    x = torch.randn(4, 16, 12, 12)
    return calibrated(nn.Sequential(*layers), x), (x,)


def _waveform():
    first = nn.utils.parametrizations.weight_norm(nn.Conv1d(1, 16, 5, dilation=2))
    return nn.Sequential(first, nn.GLU(1), nn.Conv1d(8, 4, 3)), (torch.randn(2, 1, 200),)


def _spectral(x):
    return torch.fft.irfft(torch.fft.rfft(x.float()) * 1j).to(x.dtype)


def _classifier(rows, classes, *last):
    model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, classes), *last)
    return model, (torch.randn(rows, 20),)


def _spectral_norm():
    layers = nn.utils.spectral_norm(nn.Linear(64, 64)), nn.Linear(64, 64)
    return nn.Sequential(*layers), (torch.randn(32, 64),)


CLEAN = {
    "linear": lambda: (nn.Linear(64, 64), (torch.randn(16, 64),)),
    "mlp": lambda: mlp(nn.LayerNorm(64)),
    "deep_mlp": _deep_mlp,
    "sensitive_mlp": lambda: _deep_mlp(30),
    "deep_convnet": _deep_convnet,
    "one_row": lambda: _classifier(1, 3),
    "probabilities": lambda: _classifier(64, 10, nn.Softmax(-1)),
    "logits": lambda: (Named(mlp(nn.Identity())[0]), (torch.randn(4, 48, 32),)),
    "convnet": convnet,
    "convnet_in_training": _training_convnet,
    "unet": lambda: (UNet(), (torch.randn(2, 3, 16, 16),)),
    "waveform": _waveform,
    "lstm": lambda: (Recurrent(nn.LSTM), (torch.randn(2, 40, 16),)),
    "gru": lambda: (Recurrent(nn.GRU), (torch.randn(2, 40, 16),)),
    "encoder": _encoder,
    "encoder_in_training": lambda: _encoder(is_training=True),
    "decoder": lambda: (Decoder(), (torch.randint(50, (2, 20)),)),
    "graph": lambda: (Graph(), (torch.randn(40, 16), torch.randint(40, (2, 120)))),
    "noise": lambda: mlp(Apply(lambda x: x + torch.randn_like(x) * math.e)),
    "spectral": lambda: mlp(Apply(_spectral)),
    "windows": lambda: mlp(Apply(lambda x: x.unfold(1, 4, 1).amax(-1))),
    "spectral_norm": _spectral_norm,
}
# Clean too, but on some seeds chance makes their error large, and a finding says so.
CHANCY = {
    "rrelu": lambda: mlp(Apply(lambda x: F.rrelu(x, training=True))),
    "poisson": lambda: mlp(Apply(lambda x: torch.poisson(x.exp()))),
    "one_value": lambda: _classifier(1, 1),
    "mean": lambda: _classifier(32, 64, Apply(lambda x: (x - 0.01).mean().tanh())),
}


def case(name, seed=0, dtype=BF16):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        build, dtype, culprit = FAULTY.get(name) or ((CLEAN | CHANCY)[name], dtype, None)
        return Case(*build(), dtype, culprit)


def names_rightly(report, culprit):
    named = report.culprit and report.culprit.module
    return named == culprit or bool(named and culprit and named.startswith(culprit + "."))
