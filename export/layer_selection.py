"""Parses the --layers option."""

import logging
import re
from collections.abc import Iterable, Sequence

from ..runtime.errors import InputError
from ..runtime.format.wiring import ProducerLookup, include_producer_layers

log = logging.getLogger("csaport")
LayerSelection = str | int | Iterable[int] | None


def select_layers(selection: LayerSelection, available: Sequence[int]) -> list[int]:
    """Return the sorted layer indices in `selection`: a string such as "2,3,10-12", an index or an iterable of indices.
    None selects all of `available`."""
    if selection is None:
        return list(available)
    if isinstance(selection, str):
        ranges: list[Iterable[int]] = []
        for item in selection.split(","):
            match = re.fullmatch(r"\s*(\d{1,18})\s*(?:-\s*(\d{1,18})\s*)?", item)
            if not match or int(match[1]) > int(match[2] or match[1]):
                raise InputError(f"--layers must look like 2,3,10-12, got {selection!r}")
            ranges.append(range(int(match[1]), int(match[2] or match[1]) + 1))
    else:
        ranges = [selection if isinstance(selection, Iterable) else [selection]]
    selected_layers = set()
    for layer_range in ranges:
        for layer in layer_range:
            if layer not in available:
                is_full_range = list(available) == list(range(len(available)))
                available_text = f"0 to {available[-1]}" if is_full_range else ", ".join(map(str, available))
                raise InputError(f"layer {layer!r} is out of range: the layers are {available_text}")
            selected_layers.add(int(layer))
    if not selected_layers:
        raise InputError("--layers must select at least one layer")
    return sorted(selected_layers)


def add_producer_layers(selected_layers: Sequence[int], *producer_maps: ProducerLookup) -> list[int]:
    """Return `selected_layers` plus the producer layers that they depend on, and log the added layers."""
    layers = include_producer_layers(selected_layers, *producer_maps)
    if added_layers := [layer for layer in layers if layer not in selected_layers]:
        added_text = ", ".join(map(str, added_layers))
        log.warning(
            "adding layer%s %s, whose cache entries or top-k indices the selected layers use",
            "s" * (len(added_layers) > 1),
            added_text,
        )
    return layers
