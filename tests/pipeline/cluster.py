"""Starts a Ray cluster whose nodes are all on this machine's loopback address."""

import os
import tempfile
from contextlib import contextmanager
from unittest import mock

import ray
from ray.cluster_utils import Cluster


@contextmanager
def start_cluster(node_count=2, object_store_bytes=2**28):
    """Yield the address of nodes that have one CPU each.

    The head's API server is not started, because it queries cloud metadata addresses even without usage statistics.
    """
    with (
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),  # which selects loopback
        tempfile.TemporaryDirectory() as directory,
        mock.patch.dict(
            os.environ, RAY_TMPDIR=directory, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0"
        ),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        cluster = Cluster(enable_token_auth=False)
        try:
            for _ in range(node_count):
                cluster.add_node(num_cpus=1, object_store_memory=object_store_bytes)
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


def get_worker_process_ids(interface):
    """`interface` is a `Model` or an `Engine`."""
    return ray.get([worker.__ray_call__.remote(lambda _: os.getpid()) for worker in interface._executor._group.workers])
