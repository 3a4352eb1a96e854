"""`TensorFile` returns the same tensors as the safetensors library, and reads only the requested data."""

import psutil
import pytest
import torch
from safetensors.torch import save_file

from csaport.export.checkpoints import tensor_file
from csaport.export.checkpoints.tensor_file import SAFETENSORS_DTYPES, TensorFile
from csaport.runtime import InputError


def write_tensor_file(directory, tensors):
    save_file(tensors, directory / "model.safetensors", metadata={"format": "pt"})
    return TensorFile(directory / "model.safetensors")


@pytest.mark.parametrize("upcast", [False, True])
@pytest.mark.parametrize("shape", [(), (0, 4), (3, 5, 7)], ids=str)
def test_every_dtype_loads_in_full_and_by_first_axis_index(tmp_path, monkeypatch, shape, upcast):
    monkeypatch.setattr(tensor_file, "_UPCAST_CHUNK_SIZE", 16)
    generator = torch.Generator().manual_seed(0)
    dtypes = {name: dtype for name, dtype in SAFETENSORS_DTYPES.items() if name != "F4"}
    tensors = {name: (100 * torch.rand(shape, generator=generator)).to(dtype) for name, dtype in dtypes.items()}
    file = write_tensor_file(tmp_path, tensors)
    for name, tensor in tensors.items():
        assert file.headers[name] == (name, shape)
        for index in (None, *range(shape[0] if shape else 0)):
            actual = file.load(name, index, upcast)
            assert actual.dtype == (torch.float32 if upcast and name in ("F16", "BF16") else tensor.dtype)
            assert torch.equal(actual.double(), (tensor if index is None else tensor[index]).double())


def test_f4_loads_as_packed_bytes(tmp_path):
    packed = torch.arange(24, dtype=torch.uint8).reshape(2, 3, 4)
    file = write_tensor_file(tmp_path, {"codes": packed.view(torch.float4_e2m1fn_x2)})
    assert file.headers["codes"] == ("F4", (2, 3, 8))
    assert torch.equal(file.load("codes"), packed) and torch.equal(file.load("codes", 1), packed[1])


@pytest.mark.skipif(not psutil.LINUX, reason="requires Linux's read_chars I/O counter")
def test_one_stacked_expert_is_read_without_the_others(tmp_path):
    file, process = write_tensor_file(tmp_path, {"experts": torch.ones(32, 256, 256)}), psutil.Process()
    initial_read_bytes = process.io_counters().read_chars
    expert = file.load("experts", 7)
    assert expert.nbytes <= process.io_counters().read_chars - initial_read_bytes < 16 * expert.nbytes


def test_file_rewritten_after_opening_is_reported(tmp_path):
    file = write_tensor_file(tmp_path, {"weight": torch.ones(100)})
    write_tensor_file(tmp_path, {"bias": torch.zeros(100), "weight": torch.ones(100)})
    with pytest.raises(InputError, match=r"model\.safetensors changed"):
        file.load("weight")
