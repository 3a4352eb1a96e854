"""Exports a model for a GPU from a checkpoint in DeepSeek's published formats, with random weights."""

from csaport.export import export
from tests.helpers import write_published_checkpoint


def export_published_model(config, directory, **options):
    directory.mkdir()
    source = write_published_checkpoint(directory / "checkpoint", config)
    export(source, directory / "out", whole_model=True, **{"provider": "cuda", "verify": False} | options)
    return directory / "out"
