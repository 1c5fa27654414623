"""Either side may leave out a head that is tied to the embedding."""

import pytest
from integer_layers import as_gptq, saved
from support import normal

import bf16cli

LAYER, EMBEDDING, OTHER = (normal((64, 64), seed, 0.02) for seed in range(3))
HEADS = {None: {}, "copy": {"lm_head.weight": EMBEDDING}, "own": {"lm_head.weight": OTHER}}


def compared(mine, theirs, is_quantised=True, **more):
    """Each side is its kind of head, and what its config says of tying."""
    shared = {"model.embed_tokens.weight": EMBEDDING}
    arrays, config = as_gptq(LAYER) if is_quantised else ({"l.weight": LAYER}, {})
    config |= {"tie_word_embeddings": mine[1], "architectures": ["LlamaForCausalLM"]}
    got = saved(arrays | shared | HEADS[mine[0]] | more, config, "got")
    tensors = {"l.weight": LAYER} | shared | HEADS[theirs[0]]
    return bf16cli.compare(got, saved(tensors, {"tie_word_embeddings": theirs[1]}, "original"))


@pytest.mark.parametrize("is_quantised", [True, False])
@pytest.mark.parametrize(
    ("mine", "theirs", "passes"),
    [
        ((None, True), ("copy", True), True),
        ((None, None), ("copy", True), True),
        ((None, True), ("copy", False), True),
        ((None, True), ("own", True), False),
        ((None, None), ("copy", False), False),
        ((None, False), ("copy", True), False),
        ((None, False), (None, True), False),
        ((None, False), (None, None), False),
        ((None, False), (None, False), True),
        (("copy", False), (None, True), True),
        (("own", False), (None, True), False),
        (("own", True), ("own", False), False),
    ],
)
def test_the_head_that_is_loaded_must_be_the_originals(bf16, mine, theirs, passes, is_quantised):
    report = compared(mine, theirs, is_quantised)
    assert report.passed == passes
    assert not passes or report.only_in_got == report.only_in_reference == []


def test_a_plain_copy_may_add_no_head_to_an_untied_model(bf16):
    assert not compared(("copy", False), (None, False), is_quantised=False).passed


@pytest.mark.parametrize("size", [0, 1])
def test_a_tied_head_may_gain_no_bias(bf16, size):
    bias = {"lm_head.bias": size * OTHER[0]}
    assert compared((None, True), (None, True), **bias).passed == (size == 0)


@pytest.mark.parametrize(
    ("name", "verdict"), [("cls.predictions.decoder", "close"), ("x", "usual")]
)
def test_an_untied_head_may_have_another_name(bf16, name, verdict):
    report = compared((None, False), (None, True), **{f"{name}.weight": EMBEDDING})
    assert report.verdict == verdict
