import io
import tracemalloc

import numpy as np
import pytest
import safetensors
import safetensors.numpy

from xaccel import CheckpointError
from xaccel.checkpoints.files import Snapshot, read, write
from xaccel.storage import HostTensor, tensor_files, tensors

NUMPY_DTYPES = [
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64"),
]


def layouts(dtype):
    base = (np.arange(60) % 7).astype(dtype).reshape(3, 4, 5)
    return {
        "plain": base,
        "scalar": base[1, 1, 1, ...],
        "empty": base[:, :0],
        "transposed": base.T,
        "strided": base[::-1, 1::2, ::3],
        "column": base[:, 0, 1],
        "broadcast": np.broadcast_to(base[0, 0], (9, 5)),
    }


@pytest.mark.parametrize("chunk_bytes", [16, 1 << 20])
def test_every_dtype_and_layout_comes_back_writable(tmp_path, monkeypatch, describe, chunk_bytes):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", chunk_bytes)
    model = {
        f"{name}.{layout}": HostTensor(name, array)
        for name, dtype in tensors.DTYPES.items()
        for layout, array in layouts(dtype.held_as).items()
    }
    write(tmp_path, Snapshot({"model": model}, {}))
    back = read(tmp_path).models["model"]
    assert describe(back) == describe(model)
    assert all(tensor.array.flags.writeable for tensor in back.values())


def test_the_safetensors_library_reads_our_files(tmp_path, describe):
    arrays = {f"{d}.{name}": array for d in NUMPY_DTYPES for name, array in layouts(d).items()}
    model = {key: HostTensor(array.dtype.name, array) for key, array in arrays.items()}
    write(tmp_path, Snapshot({"model": model}, {}))
    with safetensors.safe_open(str(tmp_path / "model.safetensors"), "np") as file:
        assert file.metadata() == {"format": "pt"}
        assert sorted(file.keys()) == sorted(arrays)
        for key, array in arrays.items():
            assert describe(file.get_tensor(key)) == describe(array)


def test_the_library_sees_bfloat16_and_both_keys_of_a_tied_weight(tmp_path):
    tied = HostTensor("bfloat16", np.array([0x3F80, 0xC000], np.uint16))
    write(tmp_path, Snapshot({"model": {"embed": tied, "head": tied}}, {}))
    found = dict(safetensors.deserialize((tmp_path / "model.safetensors").read_bytes()))
    expected = {"dtype": "BF16", "shape": [2], "data": b"\x80\x3f\x00\xc0"}
    assert found == {"embed": expected, "head": expected}


def test_we_read_the_librarys_files(describe):
    arrays = {dtype: layouts(dtype)["plain"] for dtype in NUMPY_DTYPES}
    data = safetensors.numpy.save(arrays)
    found = tensor_files.deserialize(io.BytesIO(data).readinto, len(data))
    assert {key: describe(found[key].array) for key in found} == {
        key: describe(array) for key, array in arrays.items()
    }


def test_a_big_endian_tensor_keeps_its_values(tmp_path):
    write(tmp_path, Snapshot({"model": {"w": HostTensor("int32", np.array([1, 258], ">i4"))}}, {}))
    assert read(tmp_path).models["model"]["w"].array.tolist() == [1, 258]


def test_a_numpy_scalar_is_a_tensor_with_no_axes():
    assert HostTensor("float32", np.float32(2)).shape == ()


@pytest.mark.parametrize(("dtype", "held_as"), [("qint8", "int8"), ("bfloat16", "float32")])
def test_a_wrong_dtype_is_refused(dtype, held_as):
    with pytest.raises(CheckpointError, match=dtype):
        HostTensor(dtype, np.zeros(1, held_as))


@pytest.mark.parametrize(
    ("dtype", "non_finite"),
    [
        ("float8_e4m3fn", [0x7F, 0xFF]),
        ("float8_e5m2", [0x7C, 0x7D, 0x7E, 0x7F, 0xFC, 0xFD, 0xFE, 0xFF]),
        ("float8_e4m3fnuz", [0x80]),
        ("float8_e5m2fnuz", [0x80]),
        ("float8_e8m0fnu", [0xFF]),
        ("uint8", []),
    ],
)
def test_is_finite_knows_every_float8_value(dtype, non_finite):
    found = [bits for bits in range(256) if not HostTensor(dtype, np.uint8(bits)).is_finite()]
    assert found == non_finite


def test_bfloat16_is_finite_where_the_float32_with_those_top_bits_is():
    bits = np.arange(1 << 16, dtype=np.uint16)
    finite = np.isfinite((bits.astype(np.uint32) << 16).view(np.float32))
    assert HostTensor("bfloat16", bits[finite]).is_finite()
    assert not any(HostTensor("bfloat16", one).is_finite() for one in bits[~finite])


@pytest.mark.parametrize("dtype", ["float16", "float32", "complex64"])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_is_finite_looks_at_every_element(monkeypatch, dtype, bad):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 16)
    for index in range(35):
        array = np.zeros((5, 7), dtype).T
        assert HostTensor(dtype, array).is_finite()
        array.flat[index] = bad
        assert not HostTensor(dtype, array).is_finite()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_write_makes_no_copy_and_a_read_makes_one(tmp_path, monkeypatch, order):
    monkeypatch.setattr(tensors, "CHUNK_BYTES", 1 << 16)
    array = np.ones((1024, 1024), np.float32, order=order)
    model = {"w": HostTensor("float32", array)}
    saved = Snapshot({"model": model}, {"moment": array}, model)
    tracemalloc.start()
    try:
        write(tmp_path, saved)
        after_write = tracemalloc.get_traced_memory()[1]
        read(tmp_path)
        after_read = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert after_write < array.nbytes / 8
    assert 2 * array.nbytes <= after_read < 2.2 * array.nbytes
