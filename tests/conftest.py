import copy
import functools
import gc
import os
from types import SimpleNamespace

import pytest
from filelock import FileLock

from csaport.export import export
from csaport.export.tracing import stage_writer
from csaport.runtime.decoder import linked_step
from csaport.runtime.format.files import compute_content_digest

from .helpers import (
    CORE,
    DRAFTING_OPTIONS,
    DRAFTING_V4,
    DRAFTING_V41,
    LATENT,
    SHORT_V41,
    SHORT_V41_OPTIONS,
    create_v41_config,
    generate_latent_tensors,
    write_checkpoint,
    write_published_checkpoint,
)

os.environ["HF_HUB_OFFLINE"] = "1"  # the Hub tests run in subprocesses, against a loopback server


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sources")
    return {
        "tiny": "preset:tiny",
        "v41": "preset:v41-tiny",
        "published": write_published_checkpoint(directory / "published"),
        "short_v41": write_published_checkpoint(directory / "short_v41", create_v41_config(SHORT_V41)),
        "drafting_v4": write_published_checkpoint(directory / "drafting_v4", DRAFTING_V4),
        "drafting_v41": write_published_checkpoint(directory / "drafting_v41", create_v41_config(DRAFTING_V41)),
        "latent": write_checkpoint(directory / "latent", LATENT, generate_latent_tensors()),
        "csa_core": write_checkpoint(directory / "csa_core", CORE),
        "hca_core": write_checkpoint(directory / "hca_core", CORE | {"model_type": "hca_core"}),
    }


@pytest.fixture(scope="session")
def create_export(request, tmp_path_factory, sources):
    """Return a factory of verified exports, cached across workers. A test must copy an export before modifying it."""
    worker_directory = tmp_path_factory.getbasetemp()
    root = worker_directory.parent if hasattr(request.config, "workerinput") else worker_directory

    @functools.cache
    def get_or_create_export(source="tiny", **options):
        directory = root / f"export-{compute_content_digest(repr((source, sorted(options.items()))).encode())}"
        with FileLock(directory.with_suffix(".lock")):
            if not (directory / "out").exists():
                export(
                    sources[source], directory / "out", **({} if "core" in source else {"max_context": 600}) | options
                )
        return directory / "out"

    return get_or_create_export


@pytest.fixture(scope="session")
def short_v41_export(create_export):
    return create_export("short_v41", **SHORT_V41_OPTIONS, verify=False)


@pytest.fixture(scope="session")
def drafting_v41_export(create_export):
    return create_export("drafting_v41", **DRAFTING_OPTIONS)


@pytest.fixture(scope="session", autouse=True)
def trace_cache():
    """Reuse traced graphs across exports of equal blocks while `enabled` is set."""
    cache, trace = SimpleNamespace(enabled=True, graphs={}), stage_writer._trace_graph

    def cached_trace(block, layout, graph_plan):
        if not cache.enabled:
            return trace(block, layout, graph_plan)
        if (key := (type(block), block.config, block.settings, graph_plan)) not in cache.graphs:
            cache.graphs[key] = trace(block, layout, graph_plan)
        return copy.deepcopy(cache.graphs[key])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stage_writer, "_trace_graph", cached_trace)
        yield cache


@pytest.fixture(autouse=True)
def disable_trace_cache_under_patches(request, trace_cache):
    """Disable the cache in tests that use `monkeypatch`, because a patch may change a block's traced graph."""
    trace_cache.enabled = "monkeypatch" not in request.fixturenames
    yield
    trace_cache.enabled = True


@pytest.fixture
def force_shared_session(monkeypatch):
    """Prepack all graphs into one shared session. By default most tiny graphs are low-cost and get one session each."""
    monkeypatch.setattr("csaport.runtime.backends.cpu.backend.LOW_COST_SECONDS", 0)


@pytest.fixture(scope="session", autouse=True)
def linked_step_limit():
    """Test models are small, and would all decode through model.onnx. This makes them run like large ones."""
    default_limit = linked_step.MAX_WEIGHT_BYTES
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linked_step, "MAX_WEIGHT_BYTES", 0)
        yield default_limit


@pytest.fixture
def link_small_models(linked_step_limit):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(linked_step, "MAX_WEIGHT_BYTES", linked_step_limit)
        yield


def pytest_collection_finish():
    """The libraries' objects live until exit. Scanning them in every full collection takes a tenth of the run."""
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--must-run", action="store_true", help="fail if every test was skipped")


def pytest_sessionfinish(session, exitstatus):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if session.config.getoption("--must-run") and not exitstatus and not reporter.stats.get("passed"):
        reporter.write_line("\n--must-run requires at least 1 passed test, got 0.", red=True)
        session.exitstatus = pytest.ExitCode.TESTS_FAILED
