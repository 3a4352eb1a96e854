"""csaport's exception types. `exit_status` is the CLI's exit status for each."""


class CsaportError(Exception):
    exit_status = 2


class InputError(CsaportError, ValueError):
    """An invalid file, option or array."""


class CorruptExportError(InputError):
    """A graph or weights file that is missing or cannot be loaded."""


class NotFiniteError(InputError):
    """A step wrote a value that is not finite."""


class ProviderError(CsaportError, RuntimeError):
    """A provider, library or device that is unavailable."""


class CheckError(CsaportError):
    """A verification or a build that failed."""

    exit_status = 1
