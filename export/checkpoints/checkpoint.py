"""Selects the safetensors files that hold a checkpoint's weights, and reads their tensors."""

import fnmatch
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from torch import Tensor

from ...runtime.errors import InputError
from ...runtime.format.stages import is_contained_path
from .config_fields import read_json
from .tensor_file import SAFETENSORS_DTYPES, TensorFile, TensorHeader

INDEX_FILE_NAME = "model.safetensors.index.json"
SINGLE_FILE_NAME = "model.safetensors"
INDEX_PATTERN = "[!.]*.safetensors.index*.json"
FLOAT_DTYPES = ("F32", "BF16", "F16", "F64")
_UNSUPPORTED_SUFFIXES = (".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".npz", ".pt", ".pth")


class Checkpoint:
    """`file_names` lists the files of `directory`, including those that are not downloaded yet.

    `entry_file` is the index file or the single weights file. `extra_files` are the other safetensors files.
    """

    def __init__(self, directory: Path, file_names: Collection[str]) -> None:
        self.directory, self._open_files = directory, dict[str, TensorFile]()
        raise_if_adapter(directory, file_names)
        safetensors_files = sorted(fnmatch.filter(file_names, "[!.]*.safetensors"))
        indexes = {
            name: _read_weight_map(directory / name) for name in sorted(fnmatch.filter(file_names, INDEX_PATTERN))
        }
        # Saving a model as a single file over its own shards deletes the shards and leaves a stale index.
        valid_indexes = [
            name
            for name, weight_map in indexes.items()
            if not safetensors_files or set(weight_map.values()) & set(file_names)
        ]
        self.entry_file = self._select_entry_file(
            valid_indexes or ([SINGLE_FILE_NAME] if SINGLE_FILE_NAME in safetensors_files else safetensors_files),
            file_names,
        )
        self.index = indexes.get(self.entry_file)
        self.shards = {self.entry_file} if self.index is None else set(self.index.values())
        self.extra_files = [file for file in safetensors_files if file not in self.shards]

    def _select_entry_file(self, candidates: list[str], file_names: Collection[str]) -> str:
        if not candidates:
            other_files = ", ".join(sorted(name for name in file_names if name.endswith(_UNSUPPORTED_SUFFIXES))[:3])
            remediation = f": convert {other_files}" if other_files else ""
            raise InputError(
                f"{self.directory} has no {SINGLE_FILE_NAME} and no {INDEX_FILE_NAME}; "
                f"only safetensors is supported{remediation}"
            )
        if len(candidates) > 1:
            description = (
                "multiple index files"
                if candidates[0].endswith(".json")
                else f"multiple safetensors files but no {INDEX_FILE_NAME}"
            )
            candidate_list = ", ".join(candidates[:4]) + (", ..." if candidates[4:] else "")
            raise InputError(
                f"{self.directory} has {description} ({candidate_list}): keep one set of weights, with its index"
            )
        return candidates[0]

    @cached_property
    def weight_map(self) -> dict[str, str]:
        """The file name of each tensor, by tensor name."""
        if self.index is not None:
            return self.index
        return dict.fromkeys(self._get_tensor_names(self.entry_file), self.entry_file)

    def iter_unindexed_tensors(self) -> Iterator[tuple[str, str]]:
        """Yield (tensor name, file name) for each tensor in a file that `weight_map` does not assign it to. Other
        loaders may prefer these tensors."""
        for file in (*self.extra_files, *sorted(self.shards)):
            try:
                yield from ((name, file) for name in self._get_tensor_names(file) if self.weight_map.get(name) != file)
            except InputError:
                if file in self.extra_files:  # a missing or truncated shard affects only its own layers
                    raise

    def get_header(self, name: str, dtypes: Collection[str], *shapes: tuple[int, ...]) -> TensorHeader:
        """Return the dtype and shape of tensor `name` without reading its data. Raise InputError unless the dtype is in
        `dtypes` and the shape is in `shapes`. Empty `shapes` allows any shape."""
        if (header := self._open_file(self.weight_map[name]).headers.get(name)) is None:
            raise InputError(
                f"tensor {name} is missing from {self.weight_map[name]}, the file that weight_map specifies"
            )
        if header.dtype not in dtypes:
            raise InputError(f"{name} is stored as {header.dtype}, expected one of {', '.join(dtypes)}")
        if shapes and header.shape not in shapes:
            raise InputError(f"{name} has shape {list(header.shape)}, but config.json implies {list(shapes[0])}")
        return header

    def load(self, name: str, index: int | slice | None = None, upcast: bool = False) -> Tensor:
        self.get_header(name, SAFETENSORS_DTYPES)
        return self._open_file(self.weight_map[name]).load(name, index, upcast)

    def _get_tensor_names(self, file: str) -> list[str]:
        return list(self._open_file(file).headers)

    def _open_file(self, file: str) -> TensorFile:
        if file not in self._open_files:
            self._open_files[file] = TensorFile(self.directory / file)
        return self._open_files[file]


def raise_if_adapter(location: Path | str, file_names: Collection[str]) -> None:
    adapter_files = fnmatch.filter(file_names, "adapter_config.json") + fnmatch.filter(file_names, "adapter_model.*")
    if adapter_files:
        alternative = ", or move these files away to export the base model" if "config.json" in file_names else ""
        raise InputError(
            f"{location} contains an adapter ({', '.join(adapter_files)}), which from_pretrained would apply. Merge it "
            f"into its base model with PEFT's merge_and_unload() and save that{alternative}"
        )


def _read_weight_map(path: Path) -> dict[str, str]:
    weight_map = read_json(path).get("weight_map")
    if not isinstance(weight_map, dict):
        raise InputError(f"{path} has no weight_map")
    for name, file in weight_map.items():
        if not isinstance(file, str) or not is_contained_path(file):
            raise InputError(f"{path} has a path outside the checkpoint directory: weight_map[{name!r}] is {file!r}")
    return weight_map
