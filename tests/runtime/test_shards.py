import pytest

from csaport.export import VerificationError, verify
from csaport.runtime import InputError, Session

from ..helpers import LAYER_KINDS, assert_close, copy_directory, open_stored_weight, run_in_chunks, sample_normal


@pytest.mark.parametrize("layer", LAYER_KINDS)
@pytest.mark.parametrize("shard_count", [2, 4])
def test_shard_outputs_sum_to_the_layer_output(create_export, layer, shard_count):
    x, export_directory = sample_normal(1, 300, 128), create_export(shards=shard_count, tune="gpu")
    shard_outputs = [
        run_in_chunks(Session(export_directory, layer, shard=shard), [200, 1, 99], x=x) for shard in range(shard_count)
    ]
    assert_close(sum(shard_outputs), Session(create_export(), layer).run(x))


def test_a_sharded_export_requires_the_shard_argument(create_export):
    with pytest.raises(InputError, match="choose one of 0 to 1 with shard="):
        Session(create_export(shards=2, tune="gpu"), 1)


def test_verification_covers_each_shard(create_export, tmp_path):
    export_directory = copy_directory(create_export(shards=2, tune="gpu"), tmp_path)
    with open_stored_weight(export_directory / "layer_2" / "shard_1", "attn_sink.weight") as sinks:
        sinks[:] = sinks[::-1].copy()
    with pytest.raises(VerificationError, match=r"layer 2 \(hca\) shard 1, position"):
        verify(export_directory)
