"""Assigns memory to the values of a program."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..backends.gpu.tensors import DeviceTensor
from ..format.program import Call
from ..format.stages import DTYPES, Array, Value
from ..steps.runner import StageRunner


class ValueAllocator[T: Array | DeviceTensor]:
    """Gives the program's values their scratch tensors. A value's tensor is reused after its last reader, unless the
    step `is_observed`, which also adds the outputs that only verification reads."""

    def __init__(
        self,
        get_scratch: Callable[[str, tuple[int, ...], np.dtype[Any]], T],
        calls: Sequence[Call],
        output_names: Sequence[str],
        is_observed: bool,
    ) -> None:
        self._get_scratch: Callable[[str, tuple[int, ...], np.dtype[Any]], T] = get_scratch
        self._calls, self._is_observed, self._last_readers = calls, is_observed, find_last_readers(calls, output_names)
        self._free_tensors: defaultdict[object, list[T]] = defaultdict(list)
        self._tensor_count = 0
        self.tensors: dict[str, T] = {}

    def allocate_input(self, name: str, port: Value, row_count: int) -> T:
        """Its padding rows keep earlier inputs, so token ids there are always valid."""
        self._last_readers.pop(name, None)
        self.tensors[name] = self._get_scratch(f"input_{name}", (row_count, *port.shape[2:]), DTYPES[port.dtype])
        return self.tensors[name]

    def allocate_ports(self, call_index: int, runner: StageRunner, row_count: int) -> dict[str, T]:
        call = self._calls[call_index]
        tensors: dict[str, T] = {port_name: self.tensors[name] for port_name, name in call.inputs.items()}
        for port in iter_token_outputs(runner):
            if port.name in call.outputs or self._is_observed:
                tensors[port.name] = self._allocate((row_count, *port.shape[2:]), port.dtype)
        self.tensors |= {name: tensors[port_name] for port_name, name in call.outputs.items()}
        for name in dict.fromkeys(call.inputs.values()):
            if self._last_readers.get(name) == call_index and not self._is_observed:
                self._free_tensors[self.tensors[name].shape, self.tensors[name].dtype.name].append(self.tensors[name])
        return tensors

    def _allocate(self, shape: tuple[int, ...], dtype: str) -> T:
        if free_tensors := self._free_tensors[shape, dtype]:
            return free_tensors.pop()
        self._tensor_count += 1
        return self._get_scratch(f"value_{self._tensor_count}", shape, DTYPES[dtype])


def find_last_readers(calls: Sequence[Call], output_names: Sequence[str]) -> dict[str, int]:
    """Return the index of the last call that reads each value, except for `output_names`."""
    return {
        name: index for index, call in enumerate(calls) for name in call.inputs.values() if name not in output_names
    }


def iter_token_outputs(runner: StageRunner) -> Iterator[Value]:
    return (port for port in runner.stage.graphs[0].outputs if port.role in ("token", "check"))
