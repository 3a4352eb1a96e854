"""Formats sizes, tables and layer names for display."""

from collections.abc import Sequence


def format_size(size: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale:
            return f"{size / scale:.1f} {unit}"
    return f"{size:.0f} B"


def format_table(rows: Sequence[Sequence[object]], indent: str = "") -> str:
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join(indent + "  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in cells)


def format_layer_name(layer: int, kind: str, shard: int, shard_count: int) -> str:
    return f"layer {layer} ({kind})" + (f" shard {shard}" if shard_count > 1 else "")
