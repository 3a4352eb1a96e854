"""Splits a model's layers over devices, and decides which layers' experts stay in host memory."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..errors import InputError
from .sizes import ModelSizes

_MAX_SUGGESTED_DEVICES = 16


class DevicePlan(NamedTuple):
    """With `streams_experts`, `device_bytes` includes a buffer into which a long step uploads a layer's experts."""

    name: str
    layers: range
    device_bytes: int
    free_bytes: int
    host_expert_layers: list[int]
    host_bytes: int
    streams_experts: bool

    @property
    def fits(self) -> bool:
        return self.device_bytes <= self.free_bytes


def split_layers(sizes: ModelSizes, layers: range, capacities: Sequence[int], includes_experts: bool) -> list[range]:
    """Return a range of `layers` for each of `capacities`, so that the fullest device is as empty as possible."""
    stops = [*(layer for layer in sizes.boundaries if layers.start < layer < layers.stop), layers.stop]
    if len(stops) < len(capacities):
        reason = "" if len(stops) == len(layers) else ", because layers that share a cache must stay together"
        raise InputError(
            f"{len(layers)} layers can be split into at most {len(stops)} parts{reason}: got {len(capacities)}"
        )
    best_by_stop: dict[int, tuple[float, list[range]]] = {layers.start: (0, [])}
    for capacity in capacities:
        candidates = (
            (
                max(load, sizes.count_bytes(range(start, stop), includes_experts) / max(capacity, 1)),
                [*ranges, range(start, stop)],
            )
            for start, (load, ranges) in best_by_stop.items()
            for stop in stops
            if stop > start
        )
        best_by_stop = {x[1][-1].stop: x for x in sorted(candidates, key=lambda x: -x[0])}
    return best_by_stop[layers.stop][1]


def plan_device(sizes: ModelSizes, name: str, layers: range, free_bytes: int, allows_host_experts: bool) -> DevicePlan:
    """Spare memory first goes to the buffer for streaming, and then to the experts of the first layers."""
    size, host_experts = sizes.count_bytes(layers, includes_experts=True), sizes.select_experts(layers)
    if size <= free_bytes or not allows_host_experts:
        return DevicePlan(name, layers, size, free_bytes, [], 0, False)
    size, buffer_size = sizes.count_bytes(layers, includes_experts=False), max(host_experts.values())
    size += buffer_size * (streams_experts := size + buffer_size <= free_bytes)
    for layer in list(host_experts):
        if size + host_experts[layer] <= free_bytes:
            size += host_experts.pop(layer)
    return DevicePlan(name, layers, size, free_bytes, list(host_experts), sum(host_experts.values()), streams_experts)


def plan_devices(
    sizes: ModelSizes, layers: range, free_bytes: Mapping[str, int], allows_host_experts: bool
) -> list[DevicePlan]:
    """`free_bytes` is by each device's display name. The plans may not fit."""
    for includes_experts in (True, False) if allows_host_experts else (True,):
        ranges = split_layers(sizes, layers, list(free_bytes.values()), includes_experts)
        plans = [
            plan_device(sizes, name, own_layers, size, allows_host_experts)
            for (name, size), own_layers in zip(free_bytes.items(), ranges, strict=True)
        ]
        if all(plan.fits for plan in plans):
            break
    return plans


def raise_if_too_large(sizes: ModelSizes, plans: Sequence[DevicePlan]) -> None:
    if not all(plan.fits for plan in plans):
        raise InputError(
            f"the model does not fit: {'; '.join(map(format_plan, plans))}. {suggest_placements(sizes, plans)}"
        )


def format_plan(plan: DevicePlan) -> str:
    text = f"{plan.name} needs {_format_bytes(plan.device_bytes)} of its free {_format_bytes(plan.free_bytes)}"
    text += f" for layers {plan.layers[0]} to {plan.layers[-1]}"
    if plan.host_expert_layers:
        text += (
            f", and the host {_format_bytes(plan.host_bytes)} for the experts of {len(plan.host_expert_layers)} layers"
        )
    return text


def suggest_placements(sizes: ModelSizes, plans: Sequence[DevicePlan]) -> str:
    layers, suggestions = range(plans[0].layers.start, plans[-1].layers.stop), []
    host_plans = plan_devices(sizes, layers, {plan.name: plan.free_bytes for plan in plans}, allows_host_experts=True)
    if all(plan.fits for plan in host_plans):
        host_bytes = _format_bytes(sum(plan.host_bytes for plan in host_plans))
        suggestions.append(f"these devices with expert_device='cpu', which keeps {host_bytes} in host memory")
    capacity, max_count = max(plan.free_bytes for plan in plans), sum(layer in layers for layer in sizes.boundaries)
    for count in range(len(plans) + 1, min(max_count, _MAX_SUGGESTED_DEVICES) + 1):
        if all(sizes.count_bytes(x, True) <= capacity for x in split_layers(sizes, layers, [capacity] * count, True)):
            suggestions.append(f"{count} GPUs with {_format_bytes(capacity)} free each, through devices or ray_address")
            break
    suggestions.append("provider='cpu', which maps the experts from their files")
    return f"It would fit on: {'; or '.join(suggestions)}. A smaller max_context or fewer sequences also need less"


def _format_bytes(size: int) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
