"""A memory-mapped file of expert weights. Each expert is read and checksummed on first use."""

import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from .files import compute_content_digest
from .mapped import MappedFile, check_digest
from .stages import DTYPES, Array, Stage


class ExpertWeightFile:
    def __init__(self, export_directory: Path, stage: Stage) -> None:
        assert stage.records
        self._weight_index, self._file = stage.records, MappedFile(export_directory, stage.records)
        self._file.prefer_huge_pages()
        weight_inputs = [value for value in stage.graphs[0].inputs if value.role == "weight"]
        # QMoE's graphs take the stacked weights, and the others take one expert's.
        self._weight_inputs = [replace(x, shape=x.shape[1:]) if stage.uses_qmoe else x for x in weight_inputs]
        self._modification_time = self._file.get_modification_time()
        self._verified_weights: dict[int, dict[str, Array]] = {}

    def __len__(self) -> int:
        return len(self._weight_index.digests)

    def invalidate_if_modified(self) -> None:
        """Clear the verified weights if the file was modified, since writes reach the mapping. One system call."""
        if (current_time := self._file.get_modification_time()) != self._modification_time:
            self._verified_weights, self._modification_time = {}, current_time

    def get_expert_weights(self, expert_index: int) -> dict[str, Array]:
        """Return the verified weights of expert `expert_index`, by graph input name."""
        if expert_index not in self._verified_weights:
            weight_index = self._weight_index
            if weight_index.stacked:
                arrays = {name: array[expert_index] for name, array in self._stacked_weights.items()}
                contents = [array.view(np.uint8) for array in arrays.values()]
            else:
                contents = [self._file.data[expert_index * weight_index.stride :][: weight_index.stride]]
                arrays = self._create_views(contents[0])
            actual_digest = compute_content_digest(*(content.data for content in contents))
            check_digest(
                f"expert {expert_index} of {self._file.path}", weight_index.digests[expert_index], actual_digest
            )
            self._verified_weights[expert_index] = arrays
        return self._verified_weights[expert_index]

    def get_stacked_weights(self, used_experts: Iterable[int]) -> dict[str, Array]:
        """Return the stacked weights of all experts, after verifying the checksums of `used_experts`."""
        for expert_index in used_experts:
            self.get_expert_weights(expert_index)
        return self._stacked_weights

    def read_verified_bytes(self) -> Array:
        """Return the whole file, after verifying every expert."""
        self.get_stacked_weights(range(len(self)))
        return self._file.data

    @cached_property
    def _stacked_weights(self) -> dict[str, Array]:
        return self._create_views(self._file.data, len(self))

    def _create_views(self, data: Array, *stack_size: int) -> dict[str, Array]:
        arrays = {}
        for value in self._weight_inputs:
            dtype, shape = DTYPES[value.dtype], (*stack_size, *value.shape)
            weight_bytes = data[self._weight_index.offsets[value.name] :][: math.prod(shape) * dtype.itemsize]
            arrays[value.name] = weight_bytes.view(dtype).reshape(shape)
        return arrays

    def release_pages(self) -> None:
        self._file.release_pages()
