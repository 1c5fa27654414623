import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import save_file
from support import DTYPES, FILES, assert_same, cast, normal

from bf16cli.files.inputs import Inputs
from bf16cli.files.request import ReadOptions
from bf16cli.tensors import views
from bf16cli.tensors.tensor import ELEMENTS, Tensor


def read(operand):
    tensor = Inputs(ReadOptions()).tensor(operand)
    return tensor.values(0, tensor.count).reshape(tensor.shape)


@pytest.mark.parametrize(
    "dtype", ["<f2", ">f2", "<f4", ">f4", ">f8", "i1", ">i4", "<u4", "<i8", ">u8", "?"]
)
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("shape", [(), (7,), (3, 4, 5)])
def test_npy_and_npz_read_as_numpy_does(bf16, dtype, order, shape):
    array = np.array(np.abs(normal(shape or 1, scale=20)).reshape(shape), dtype, order=order)
    np.save("a.npy", array)
    np.savez_compressed("a.npz", x=array, other=np.array([{}]))
    assert_same(read("a.npy"), array)
    assert_same(read("a.npz:x"), array)


@given(st.lists(st.integers(1, 7), min_size=1, max_size=4), st.randoms(use_true_random=False))
def test_transposing_by_tiles(monkeypatch, shape, random):
    monkeypatch.setattr(views, "TILE_ELEMENTS", 16)
    array = np.arange(np.prod(shape), dtype=np.int64).reshape(shape)
    axes = random.sample(range(len(shape)), len(shape))
    tensor = Tensor("x", "x", array.shape, ELEMENTS["int64"], lambda a, b: array.ravel()[a:b])
    assert (
        views.transposed(tensor, axes).read(0, array.size).tolist()
        == array.transpose(axes).ravel().tolist()
    )


def test_integers_are_bits_only_when_named_so(bf16):
    np.save("a.npy", np.array([16457, -16947], np.int16))
    assert read("a.npy@int").tolist() == [16457, -16947]
    np.save("labels.npy", np.array([0, 1], np.uint8))
    assert read("labels.npy").tolist() == [0, 1]
    assert bf16.results("op relu --dtype u8", np.array([200], np.uint8)).tolist() == [200]
    np.save("wide.npy", np.array([16457, 48589]))
    assert (
        read("wide.npy@bf16").tolist() == read("a.npy@bf16").tolist() == [3.140625, -0.10009765625]
    )
    np.save("wide.npy", np.array([70_000]))
    assert "does not fit" in bf16.error("scan wide.npy@bf16")
    assert "Drop the @ suffix" in bf16.error("scan", [f"{FILES}/f32.npy@bf16"])
    assert "Unknown type" in bf16.error("scan a.npy@bf17")


def test_an_existing_file_wins_and_names_may_hold_colons(bf16):
    for name in ("all", "1,2", "a.txt@bf16", "C:\\data\\x.npy"):
        Path(name).write_text("42\n")
        assert read(name).tolist() == [42]
    save_file({"a:0": normal(2), "b@c": normal(3)}, "m.safetensors")
    assert (read("m.safetensors:a:0").size, read("m.safetensors:b@c").size) == (2, 3)
    assert "Did you mean a:0?" in bf16.error("op abs m.safetensors:a:1")


def write_safetensors(header, data=b"", claimed=None):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    Path("m.safetensors").write_bytes((claimed or len(text)).to_bytes(8, "little") + text + data)


def entry(shape, begin, end, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


@pytest.mark.parametrize(
    ("header", "size", "cause"),
    [
        ({"a": entry([2**40], 0, 2**42)}, 8, "truncated"),
        ({"a": entry([2**40], 0, 8)}, 8, "offsets span 8"),
        ({"a": entry([-2], 8, 0)}, 8, "valid dtype, shape"),
        ({"a": entry([2], 0, 8), "b": entry([2], 4, 12)}, 12, "overlap"),
        ({"a": entry([1], 4, 8)}, 8, "gap"),
        ({"a": entry([1], 0, 4)}, 8, "trailing data"),
        ({"a": entry([1] * 40, 0, 4)}, 4, "valid dtype, shape"),
        (b'{"a": {}, "a": {}}', 0, "twice"),
        (b'{"a":' + b"[" * 100_000, 0, "damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_safetensors_header_that_lies(bf16, header, size, cause):
    write_safetensors(header, bytes(size))
    assert cause in bf16.error("scan m.safetensors")


def test_huge_claims_are_refused_at_once(bf16):
    write_safetensors({"a": 1}, claimed=2**60)
    assert "claims a header" in bf16.error("scan m.safetensors")
    with open("a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(
            file, {"descr": "<f4", "fortran_order": True, "shape": (2**40, 2**20)}
        )
    assert "truncated" in bf16.error("scan a.npy")


@pytest.mark.parametrize("shard", ["../outside.safetensors", "{absolute}", "link.safetensors"])
def test_a_shard_must_stay_in_its_folder(bf16, tmp_path, shard):
    outside, folder = tmp_path / "outside.safetensors", tmp_path / "model"
    folder.mkdir()
    save_file({"w": normal(2)}, outside)
    (folder / "link.safetensors").symlink_to(outside)
    index = {"weight_map": {"w": shard.format(absolute=outside)}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "outside its folder" in bf16.error("scan model")


def test_a_hubs_cache_of_links_is_read(bf16, tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / "snapshot").mkdir()
    for number, file in enumerate(sorted((FILES / "sharded").iterdir())):
        (tmp_path / "blobs" / str(number)).write_bytes(file.read_bytes())
        (tmp_path / "snapshot" / file.name).symlink_to(f"../blobs/{number}")
    assert bf16.json("scan snapshot")["total"]["count"] == 18


def test_every_pytorch_dtype(bf16, torch):
    values = torch.tensor([[1.0, -0.5], [3.0, 0.0]])
    dtypes = [torch.float64, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2]
    torch.save(
        {str(n): values.to(dtype).T for n, dtype in enumerate(dtypes)} | {"one": values[1, 0]},
        "m.pt",
    )
    assert all(read(f"m.pt:{n}").tolist() == values.T.tolist() for n in range(len(dtypes)))
    assert read("m.pt:one") == 3


def test_a_pytorch_that_cannot_load_safely_is_refused(bf16, torch, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    assert "Install torch>=2.10" in bf16.error("scan", FILES / "tensor.pt")


SAMPLES = ["f32.npy", "fortran.npy", "bundle.npz", "single.npz", "mixed.safetensors"]


@settings(max_examples=500)
@given(
    st.sampled_from(SAMPLES),
    st.lists(st.tuples(st.integers(0, 700), st.integers(0, 255)), max_size=3),
    st.none() | st.integers(0, 700),
)
def test_a_damaged_file_gives_a_result_or_a_clear_error(bf16, name, changes, length):
    data = bytearray((FILES / name).read_bytes())
    for position, byte in changes:
        data[position % len(data)] = byte
    Path(name).write_bytes(data[:length])
    assert bf16("scan --json", name).status in (0, 2)


@given(st.binary(max_size=40), st.sampled_from(["", "@bf16", "@f64", "@e4m3", "@int"]))
def test_random_bytes_give_a_result_or_a_clear_error(bf16, data, suffix):
    assert bf16("scan", f"-{suffix}", stdin=data).status in (0, 2)


@pytest.mark.parametrize("dtype", DTYPES)
def test_raw_dumps_are_never_taken_for_text(bf16, dtype):
    for seed in range(60):
        values = cast(normal(1 + seed % 6, seed), dtype)
        values.astype(DTYPES[dtype]).tofile("dump.bin")
        assert_same(read(f"dump.bin@{dtype}"), values)


def test_a_damaged_member_spares_the_rest_of_an_npz(bf16, tmp_path):
    np.savez(path := tmp_path / "two.npz", a=np.full(4, 1.5, "f4"), b=np.ones(4, "f4"))
    path.write_bytes(path.read_bytes().replace(np.full(4, 1.5, "f4").tobytes(), bytes(16)))
    assert bf16.json(f"scan {path}:b")["total"]["count"] == 4
    assert "damaged" in bf16.error(f"scan {path}:a")
