"""Tensors that are on a device, that are distributed, or that are MLX's."""

import threading

import numpy as np
import pytest
from support import cast, normal

import bf16cli
from bf16cli.errors import InputError


def test_a_device_tensor_is_copied_in_the_callers_thread(torch):
    threads = set()

    class OnDevice(torch.Tensor):
        device = torch.device("cuda")

        def detach(self):
            threads.add(threading.current_thread())
            return self.as_subclass(torch.Tensor)

    # It is large enough for two workers.
    zeros = torch.zeros(1 << 22, dtype=torch.bfloat16).as_subclass(OnDevice)
    assert bf16cli.compare({"w": zeros}, {"w": zeros}, threads=2).verdict == "exact"
    assert threads == {threading.current_thread()}


@pytest.fixture
def mesh(torch):
    """The first of two ranks, in a group that sends nothing."""
    fake = pytest.importorskip("torch.testing._internal.distributed.fake_pg")
    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=fake.FakeStore())
    yield torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_a_dtensor_is_read_only_if_this_rank_holds_all_of_it(torch, mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    x = torch.from_numpy(normal((8, 8)))

    def verdict(placement):
        return bf16cli.compare(DTensor.from_local(x.bfloat16(), mesh, [placement]), x).verdict

    assert verdict(Replicate()) == "exact"
    for placement in (Shard(0), Partial()):
        with pytest.raises(InputError, match=r"full_tensor\(\)"):
            verdict(placement)


def test_a_tensor_that_wraps_others_is_refused_with_advice(torch):
    two = pytest.importorskip("torch.testing._internal.two_tensor")
    with pytest.raises(InputError, match=r"dequantize\(\)"):
        bf16cli.compare(two.TwoTensor(torch.ones(4), torch.ones(4)), torch.ones(4))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_an_mlx_array_is_judged_in_its_own_dtype(dtype):
    mx = pytest.importorskip("mlx.core")
    x = cast(normal((8, 16)))
    got = mx.array(x).astype(getattr(mx, dtype))
    for given, wanted in (
        (got.T, x.T),
        (got[0, 0], x[0, 0]),
        (list(got), x),
        (got[:, ::2], x[:, ::2]),
    ):
        report = bf16cli.compare(given, np.asarray(wanted))
        assert (report.verdict, report.dtype) == ("exact", dtype.replace("loat", ""))
    assert bf16cli.compare({"w": got}, {"w": x}).verdict == "exact"
