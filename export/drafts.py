"""Decides whether an export includes the checkpoint's draft layers."""

import logging

from ..runtime.errors import InputError
from ..runtime.format.options import Options
from .source import CheckpointSource

log = logging.getLogger("csaport")


def select_draft(source: CheckpointSource, options: Options, draft: str | None) -> None:
    """Set `source.draft`. With a `draft` of None, draft layers that cannot be read are left out, with a warning."""
    if draft not in (None, "none", "dspark"):
        raise InputError(f"export's --draft must be none or dspark, got {draft!r}")
    if draft and source.decoder is None:
        raise InputError("--draft applies only with --whole-model")
    if draft == "none" or source.decoder is None:
        return
    try:
        source.enable_draft(options)
    except InputError as error:
        if draft:
            raise
        log.warning("the export will have no draft layers: %s", error)
    if draft and source.draft is None:
        raise InputError(
            f"{source.identity.location} has no DSpark draft layers: they need the dspark_* fields in config.json, "
            "and the tensor mtp.0.main_proj.weight"
        )
