"""Snapshots, saved state, and backward compatibility with stored formats."""

from dataclasses import asdict

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from csaport.export import export, inspect, verify
from csaport.runtime import InputError, Model, Session, Stack
from csaport.runtime.format.manifest import Manifest
from csaport.runtime.state import snapshot

from ..helpers import (
    LAYER_KINDS,
    ROOT,
    TINY,
    assert_close,
    compute_token_errors,
    copy_directory,
    generate_v4_tensors,
    read_directory_files,
    run_in_chunks,
    sample_normal,
    write_checkpoint,
)

X = sample_normal(1, 400, 128)


@pytest.mark.parametrize("layer", LAYER_KINDS)
@pytest.mark.parametrize("length", [0, 3, 4, 5, 127, 128, 129, 130, 255, 256, 257])
def test_continuing_from_a_snapshot_or_saved_state_is_exact(create_export, tmp_path, layer, length):
    def run_continuation(session):
        return run_in_chunks(session, [1, 1, 1, 135], x=X[:, length:])

    session, loaded_session = Session(create_export(), layer), Session(create_export(), layer)
    session.run(X[:, :length])
    state = session.snapshot()
    session.save_state(tmp_path / "state")
    expected = run_continuation(session)
    for _ in range(2):  # later session calls do not modify the snapshot
        session.reset()
        session.run(-X)
        session.restore(state)
        np.testing.assert_array_equal(run_continuation(session), expected)
    loaded_session.load_state(tmp_path / "state")
    assert loaded_session.positions == [length]
    np.testing.assert_array_equal(run_continuation(loaded_session), expected)


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_half_precision_state_is_saved_losslessly_in_16_bits(create_export, tmp_path, dtype):
    saved_session, loaded_session = Session(create_export(dtype=dtype), 1), Session(create_export(dtype=dtype), 1)
    saved_session.run(X[:, :130])
    saved_session.save_state(tmp_path / "state")
    loaded_session.load_state(tmp_path / "state")
    assert {rows.itemsize for rows in loaded_session.snapshot().rows[0].values()} == {2}
    np.testing.assert_array_equal(saved_session.run(X[:, 130:]), loaded_session.run(X[:, 130:]))


def test_a_prefix_restores_into_any_row_of_an_export_of_any_capacity(create_export):
    small_session = Session(create_export(), 1)
    batched_session = Session(create_export(batch_size=3, max_context=2**16, layers=1, tune="gpu"))
    small_session.run(X[:, :131])
    batched_session.run(sample_normal(3, 200, 128), lengths=[7, 200, 0])
    batched_session.restore(small_session.snapshot(), row=1)
    assert batched_session.positions == [7, 131, 0]
    assert batched_session.snapshot(row=1).nbytes == small_session.snapshot().nbytes
    assert_close(batched_session.run(X[[0, 0, 0], 131:150])[1], small_session.run(X[:, 131:150])[0])


def test_an_incompatible_state_is_rejected_and_the_current_state_is_preserved(create_export, tmp_path):
    other_checkpoint = write_checkpoint(tmp_path / "checkpoint", TINY, generate_v4_tensors(seed=5))
    export(other_checkpoint, tmp_path / "other", layers=1, max_context=600, verify=False)
    session = Session(create_export(max_context=3), 1)
    session.run(X[:, :2])
    for export_directory, layer, message in [
        (tmp_path / "other", 1, "other weights"),
        (create_export(dtype="fp16"), 1, "dtype"),
        (create_export(rounding="deepseek"), 1, "rounding"),
        (create_export(), 2, "from layer 2"),
        (create_export(batch_size=3), 1, "3 batch rows"),
        (create_export(), 1, "capacity is 3"),
    ]:
        source_session = Session(export_directory, layer)
        source_session.run(X[[0] * source_session.batch_size, :9])
        source_session.save_state(tmp_path / "state")
        with pytest.raises(InputError, match=message):
            session.load_state(tmp_path / "state")
    assert_close(session.run(X[:, 2:3]), Session(create_export(), 1).run(X[:, :3])[:, 2:])


def test_corrupted_state_files_are_rejected(create_export, tmp_path):
    session, path = Session(create_export(), 1), tmp_path / "state"
    session.run(X[:, :9])
    session.save_state(path)
    valid_bytes, tensors = path.read_bytes(), {name: x.copy() for name, x in load_file(path).items()}
    with safe_open(path, "numpy") as file:
        metadata = file.metadata()
    no_checksum_metadata = {key: value for key, value in metadata.items() if key != "checksum"}
    for corrupt_file, message in [
        (lambda: path.write_bytes(valid_bytes[:-5]), "cannot read"),
        (lambda: save_file(tensors, path), "not a state"),
        (lambda: save_file(tensors, path, metadata | {"format_version": "3"}), "upgrade"),
        (lambda: path.write_bytes(valid_bytes[:-8] + bytes([valid_bytes[-8] ^ 1]) + valid_bytes[-7:]), "checksum"),
        (lambda: save_file(tensors | {"positions": np.array([10])}, path, metadata), "checksum"),
        (lambda: save_file(tensors, path, no_checksum_metadata), "checksum"),
        (
            lambda: save_file(
                tensors | {"positions": np.array([30])}, path, no_checksum_metadata | {"format_version": "1"}
            ),
            "corrupt: compressed",
        ),
        (lambda: save_file(tensors | {"0.window": tensors["0.window"] * np.nan}, path, metadata), "not finite"),
        (path.unlink, "cannot read"),
    ]:
        corrupt_file()
        with pytest.raises(InputError, match=message):
            session.load_state(path)
    assert session.positions == [9]


def test_a_failed_save_preserves_the_existing_file(create_export, tmp_path, monkeypatch):
    def raise_disk_full(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    session = Session(create_export(), 1)
    session.save_state(tmp_path / "state")
    original_bytes = (tmp_path / "state").read_bytes()
    monkeypatch.setattr(snapshot, "save_file", raise_disk_full)
    with pytest.raises(InputError, match="No space"):
        session.save_state(tmp_path / "state")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [original_bytes]


STORED_SAMPLES = ROOT / "tests" / "stored"


@pytest.mark.parametrize(("sample", "tolerance"), [("v1", 4e-3), ("v1-int8", 0.02), ("v2", 4e-3), ("v2-int8", 0.02)])
def test_every_export_and_state_format_version_loads_and_is_not_modified(tmp_path, sample, tolerance):
    """Each sample was written by its format version, with the state saved after 70 tokens. Never regenerate them."""
    sample_copy = copy_directory(STORED_SAMPLES / sample, tmp_path)
    stack = Stack(sample_copy / "export")
    x = np.load(STORED_SAMPLES / "v1" / "hidden_states.npy")[[0] * stack.batch_size]
    expected = [stack.run(layer, x)[:, 70:] for layer in stack.layers]
    stack.load_state(sample_copy / "state.safetensors")
    assert_close([stack.run(layer, x[:, 70:]) for layer in stack.layers], expected, tolerance)
    assert verify(sample_copy / "export")["passed"]
    inspection = inspect(sample_copy / "export")
    assert inspection["format_version"] == int(sample[1]) and inspection["verification"]["passed"]
    assert not any(layer["problems"] for layer in inspection["layers"])
    assert read_directory_files(sample_copy) == read_directory_files(STORED_SAMPLES / sample)


@pytest.mark.parametrize(("sample", "tolerance"), [("v2-whole", 1e-5), ("v2-qmoe", 0.02)])
@pytest.mark.filterwarnings("ignore:without AVX-512")
def test_a_stored_whole_model_continues_from_its_state(tmp_path, sample, tolerance):
    """The state was saved after the first 9 of the token ids 2 to 17. The stored logits are for the last token."""
    sample_copy, ids = copy_directory(STORED_SAMPLES / sample, tmp_path), list(range(2, 18))
    model, expected = Model(sample_copy / "export"), np.load(sample_copy / "logits.npy")
    assert_close(model.run([ids]), expected, tolerance)
    model.load_state(sample_copy / "state.safetensors")
    assert_close(model.run([ids[9:]]), expected, tolerance)
    assert model.tokenizer.decode(model.tokenizer.encode("é")) == "é"
    assert read_directory_files(sample_copy) == read_directory_files(STORED_SAMPLES / sample)


def test_a_stored_chat_resumes_and_continues_with_its_template():
    """The state was saved after the turn "Hi" and three tokens of its reply, with a repetition penalty."""
    model = Model(STORED_SAMPLES / "v2-chat/export")
    model.load_state(STORED_SAMPLES / "v2-chat/state.safetensors")
    assert model.generate([[]], 3) == [[143, 243, 42]] and model.generation_config.repetition_penalty == 1.3
    list(model.stream("Ok", 2, chat=True))
    assert model.snapshot().conversations[0].token_ids[13:].tolist() == [
        *model.tokenizer.encode("<end>u:Ok<end>a:"),
        203,
        210,
    ]


def test_stored_layers_with_shared_inputs_continue_from_their_state(tmp_path):
    """The state was saved after the first 70 tokens. The stored outputs are for the remaining tokens."""
    sample_copy = copy_directory(STORED_SAMPLES / "v2-v41", tmp_path)
    stack, x = Stack(sample_copy / "export"), np.load(STORED_SAMPLES / "v1" / "hidden_states.npy")[:1, :, :32]
    stack.load_state(sample_copy / "state.safetensors")
    assert_close([stack.run(layer, x[:, 70:]) for layer in stack.layers], np.load(sample_copy / "outputs.npy"), 1e-4)
    assert read_directory_files(sample_copy) == read_directory_files(STORED_SAMPLES / "v2-v41")


def test_a_migrated_manifest_matches_a_new_export_and_its_state_is_compatible(tmp_path):
    old = Manifest.load(STORED_SAMPLES / "v1" / "export")
    new = export("preset:tiny", tmp_path / "out", layers=1, **asdict(old.options))
    assert (old.buffers, old.layers[0].bindings) == (new.buffers, new.layers[0].bindings)
    for old_graph in old.layers[0].graphs:
        new_graph = next(graph for graph in new.layers[0].graphs if graph.path == old_graph.path)
        assert new_graph.inputs == old_graph.inputs and all(value in old_graph.outputs for value in new_graph.outputs)
    assert old.verification["layers"][0].keys() == new.verification["layers"][0].keys()
    old.save(tmp_path)
    assert Manifest.load(tmp_path) == old

    x, session = np.load(STORED_SAMPLES / "v1" / "hidden_states.npy"), Session(tmp_path / "out")
    session.load_state(STORED_SAMPLES / "v1" / "state.safetensors")
    assert_close(session.run(x[:, 70:]), Session(STORED_SAMPLES / "v1" / "export").run(x)[:, 70:], 4e-3)


def test_a_version_1_int8_state_loads_into_a_new_int8_export(create_export):
    x, sample_directory = np.load(STORED_SAMPLES / "v1" / "hidden_states.npy"), STORED_SAMPLES / "v1-int8"
    session = Session(create_export(weights="int8"), 1)
    session.load_state(sample_directory / "state.safetensors")
    assert (
        np.median(compute_token_errors(session.run(x[:, 70:]), Session(sample_directory / "export").run(x)[:, 70:]))
        < 0.03
    )


@pytest.mark.parametrize(
    ("preset", "options", "identities"),
    [
        ("tiny", {}, ["e539ce8393cf", "ae6e2cfe857c", "1c6061114977"]),
        (
            "tiny",
            {"weights": "int8", "rounding": "deepseek", "shards": 2, "layers": 1},
            ["0f5c35756f41", "0f5c35756f41"],
        ),
        ("latent", {}, ["7078ce46ea80"]),
    ],
)
def test_stage_identities_match_version_1(tmp_path, preset, options, identities):
    manifest = export(f"preset:{preset}", tmp_path, max_context=20, verify=False, tune="gpu", **options)
    assert [stage.identity[:12] for stage in manifest.layers] == identities


@pytest.mark.parametrize(
    ("preset", "options", "identities"),
    [
        ("v41-tiny", {}, "e3c3c5519c5c 31b55befef94 954cc454e8a3 73a85242d1cb 75c1b9f1103a b90cbffdb6ff"),
        (
            "tiny",
            {"whole_model": True},
            "78a1fedd03b3 aaa6bc735044 3296877c9512 fbfa0018b259 6e9379c44e5a 4ffd68880344 124ab2651b0a 3f34056c4a0d",
        ),
        (
            "tiny",
            {"whole_model": True, "weights": "int8", "qmoe": True},
            "674a3d1d4ee6 de72a94b2f75 0547b72ab9ed da5f57d25911 8efa5376f44b 57c27f35cd71 207f6a578645 15011c6b7e6a",
        ),
    ],
)
def test_stage_identities_match_version_2(tmp_path, preset, options, identities):
    """Identities hash config field names. A decoder's first eight stages cover every stage kind and both routers."""
    manifest = export(f"preset:{preset}", tmp_path, max_context=1, verify=False, **options)
    stages = manifest.decoder.stages[:8] if manifest.decoder else manifest.layers
    assert [stage.identity[:12] for stage in stages] == identities.split()
