"""`trace` leaves out the rows that are surely padding, and no others."""

from types import SimpleNamespace

import pytest
from commands.trace.test_quantising import Tiny, tokens
from support import finding_ids

import bf16cli

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.usefixtures("torch")


class Masked(Tiny):
    def forward(self, ids, attention_mask=None):
        return super().forward(ids)


class Cached(Tiny):
    def forward(self, ids, attention_mask, past_key_values):
        return super().forward(ids[:, -40:])


@pytest.mark.parametrize("metric", ["kl", "l2"])
@pytest.mark.parametrize("dtype", ["int4_g32", "bf16"])
@pytest.mark.parametrize(
    ("kind", "real"), [(Masked, slice(0, 30)), (Masked, slice(50, 80)), (Cached, slice(40, 70))]
)
def test_padding_counts_in_no_figure(kind, real, dtype, metric):
    ids, mask = tokens(80), torch.zeros(1, 80, dtype=torch.long)
    mask[:, real] = 1
    inputs = (ids, mask, ()) if kind is Cached else (ids, mask)
    padded = bf16cli.trace(kind(), inputs, dtype=dtype, metric=metric)
    plain = bf16cli.trace(Tiny(), ids[:, real], dtype=dtype, metric=metric)
    assert padded.error.value == pytest.approx(plain.error.value, rel=1e-3)
    assert padded.top1 == plain.top1
    assert set(finding_ids(padded.to_dict())) == {*finding_ids(plain.to_dict()), "mask"}
    shares = [{m.name: m.share for m in report.modules} for report in (padded, plain)]
    assert shares[0] == pytest.approx(shares[1], abs=1e-3)


class Taking(Tiny):
    """It takes any arguments, and its tokens by themselves or in a batch."""

    def __init__(self, *parts):
        super().__init__()
        self.config = SimpleNamespace(pad_token_id=0)
        for name in parts:
            setattr(self, name, nn.MultiheadAttention(4, 1, batch_first=True))

    def forward(self, input_ids, **others):
        return super().forward(input_ids["input_ids"] if type(input_ids) is dict else input_ids)


def rows_of(model, *args, **kwargs):
    """How many count, and whether a finding speaks of padding."""
    with bf16cli.watch(dtype="int4_g32", keep=0) as run, torch.no_grad():
        model(*args, **kwargs)
    return run.report.rows, "mask" in finding_ids(run.report.to_dict())


# Two examples, of 40 tokens and of 10.
REAL = torch.arange(40) < torch.tensor([[40], [10]])
IDS = (tokens(80).view(2, 40) % 39 + 1) * REAL
LABELS = IDS.masked_fill(~REAL, -100).index_fill(1, torch.arange(3), -100)
SHORT, BOTH = REAL & (torch.arange(40) < 30), ("encoder", "decoder")
LEFT_OUT, IN_DOUBT, NONE = (50, True), (80, True), (80, False)


@pytest.mark.parametrize(
    ("parts", "given", "expected"),
    [
        ((), {"attention_mask": REAL.long()}, LEFT_OUT),
        ((), {"attention_mask": REAL.long() | 1}, NONE),
        ((), {"attention_mask": REAL.long() * 0}, IN_DOUBT),
        ((), {"attention_mask": REAL.long()[:, :30]}, IN_DOUBT),
        # The example that fills its row tells the sense.
        ((), {"attention_mask": REAL}, LEFT_OUT),
        ((), {"attention_mask": ~REAL}, LEFT_OUT),
        ((), {"key_padding_mask": REAL}, LEFT_OUT),
        ((), {"padding_mask": ~REAL}, LEFT_OUT),
        ((), {"attention_mask": SHORT}, IN_DOUBT),
        ((), {"key_padding_mask": ~SHORT}, IN_DOUBT),
        (["attention"], {"key_padding_mask": ~SHORT}, (40, True)),
        (["attention"], {"key_padding_mask": REAL}, IN_DOUBT),
        (["attention"], {"key_padding_mask": REAL.float().log()}, LEFT_OUT),
        (["attention"], {"key_padding_mask": 1 - REAL.float()}, IN_DOUBT),
        ((), {"attention_mask": REAL.long(), "memory": torch.ones(2, 40, 8)}, IN_DOUBT),
        ((), {"attention_mask": REAL.long(), "source_ids": IDS + 1}, IN_DOUBT),
        ((), {"attention_mask": REAL.long(), "position_ids": IDS + 1}, LEFT_OUT),
        ((), {"memory_key_padding_mask": ~REAL}, NONE),
        (BOTH, {"attention_mask": REAL.long()}, NONE),
        (BOTH, {"decoder_attention_mask": REAL.long()}, LEFT_OUT),
        (BOTH, {"labels": LABELS}, LEFT_OUT),
        ((), {"labels": LABELS}, LEFT_OUT),
        ((), {"labels": IDS.index_fill(1, torch.arange(5, 10), -100)}, NONE),
        ((), {"labels": LABELS.masked_fill(~SHORT, -100)}, LEFT_OUT),
    ],
)
def test_only_a_mark_that_surely_is_the_outputs_hides_rows(parts, given, expected):
    assert rows_of(Taking(*parts), IDS, **given) == expected


def test_a_mask_may_lie_in_a_batch():
    batch = {"input_ids": IDS, "attention_mask": REAL.long()}
    assert rows_of(Taking(), batch) == LEFT_OUT
    assert rows_of(Taking(), batch | {"other": {"attention_mask": SHORT.long()}}) == IN_DOUBT


def test_the_mask_of_a_model_with_learned_queries_is_of_its_keys():
    model = Taking()
    model.latents = nn.Parameter(torch.ones(40))
    assert rows_of(model, IDS, attention_mask=REAL.long()) == IN_DOUBT


class AsLongAsTheMask(nn.Module):
    """It has 40 rows for each example. Only as "tokens" are they those of the masked sequence."""

    def __init__(self, rows):
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.slots = rows, nn.Parameter(torch.randn(40, 32))
        self.attention, self.out = nn.MultiheadAttention(32, 4, batch_first=True), nn.Linear(32, 40)

    def forward(self, x, key_padding_mask):
        asking = self.slots.expand(2, -1, -1) if self.rows == "slots" else x
        y = self.out(self.attention(asking, x, x, key_padding_mask=key_padding_mask)[0])
        if self.rows == "pooled":
            return y.mean(1)[..., None] * self.slots
        return y.transpose(1, 2) if self.rows == "channels" else y


@pytest.mark.parametrize("rows", ["tokens", "slots", "pooled", "channels"])
def test_a_row_is_padding_only_if_it_moves_with_the_masked_inputs(rows):
    model, x = AsLongAsTheMask(rows), torch.randn(2, 40, 32)
    expected = LEFT_OUT if rows == "tokens" else IN_DOUBT
    assert rows_of(model, x, key_padding_mask=~REAL) == expected
    assert bf16cli.trace(model, (x, ~REAL)).top1.rows == expected[0]


@pytest.mark.parametrize("batch", [2, 40])
@pytest.mark.parametrize("batch_first", [True, False])
def test_either_axis_may_be_the_batch(batch, batch_first):
    torch.manual_seed(0)
    padding, x = ~REAL.repeat(batch // 2, 1), torch.randn(batch, 40, 32)
    # Any row of the padding that counted would show in the error.
    spoiled = x.masked_fill(padding[..., None], 1e3)
    model = nn.TransformerEncoderLayer(32, 4, 32, dropout=0, batch_first=batch_first)
    first, second = (
        bf16cli.trace(model, (v if batch_first else v.transpose(0, 1), None, padding), dtype="nf4")
        for v in (x, spoiled)
    )
    assert first.rows == 25 * batch and first.error == second.error


def test_pytorchs_attention_hides_rows_only_where_it_attends_to_itself():
    model, x = nn.MultiheadAttention(32, 4), torch.randn(40, 2, 32)
    assert rows_of(model, x, x, x, key_padding_mask=~REAL) == LEFT_OUT
    assert rows_of(model, x + 1, x, x, key_padding_mask=~REAL) == IN_DOUBT


def test_a_sequence_that_generate_has_finished_is_left_out():
    class Generating(Tiny):
        def _sample(self):
            for step in range(4):
                unfinished_sequences = (torch.tensor([1, 4, 2]) > step).long()
                self(tokens(3, step).T * unfinished_sequences[:, None])

        def generate(self):
            self._sample()

    with bf16cli.watch(dtype="int4_g32", keep=0) as run:
        Generating().generate()
    counts = {finding.id: finding.count for finding in run.report.findings}
    assert (run.report.rows, counts["mask"]) == (7, 5)
