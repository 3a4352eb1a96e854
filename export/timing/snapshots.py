"""Random states, from which a benchmark starts at any context."""

from collections.abc import Sequence

import numpy as np

from ...runtime import Snapshot
from ...runtime.format.manifest import Manifest
from ...runtime.format.stages import DTYPES, Stage
from ...runtime.state.layout import SnapshotLayout
from ..verification.scenarios import generate_random_state


def create_random_snapshot(manifest: Manifest, stages: Sequence[Stage], position: int) -> Snapshot:
    """Return random state at `position` without running any step. A step's time does not depend on cache values."""
    buffer_names = [stage.bindings[pair.input] for stage in stages for pair in stage.graphs[0].state]
    buffers = {name: manifest.buffers[name] for name in buffer_names}
    state = generate_random_state(buffers, position, np.random.default_rng(0))
    row_state = {name: rows.astype(DTYPES[buffers[name].dtype]) for name, rows in state.items()}
    return SnapshotLayout(stages, buffers).create_snapshot([(position, row_state)] * manifest.options.batch_size)
