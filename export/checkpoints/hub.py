"""Downloads from the Hugging Face Hub only the files that contain the selected layers."""

import glob
from collections.abc import Iterable
from pathlib import Path

from huggingface_hub import get_cached_repo_tree, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import CachedRepoTreeNotFoundError

from ...runtime.errors import InputError


class HubSnapshot:
    """One commit of a repository. `directory` is its snapshot in the local cache, populated as files are fetched."""

    def __init__(self, repository: str, revision: str | None) -> None:
        self.repository = repository
        self.directory = self._download_files(
            ["config.json"], revision, "is not a directory, and the Hub download failed for"
        )
        self.commit, self._has_listing = self.directory.name, True
        try:
            self.file_sizes = {file.path: file.size for file in get_cached_repo_tree(repository, revision=self.commit)}
        except CachedRepoTreeNotFoundError:  # offline, in a cache that was populated one file at a time
            self.file_sizes, self._has_listing = {path.name: 0 for path in self.directory.glob("*")}, False

    def is_existence_known(self, file: str) -> bool:
        """Return whether the cache records if `file` exists. Without the repository's listing, it records only the
        files that were previously requested from the Hub."""
        return self._has_listing or try_to_load_from_cache(self.repository, file, revision=self.commit) is not None

    def get_download_size(self, files: Iterable[str]) -> int:
        return sum(self.file_sizes.get(file, 0) for file in self._get_missing_files(files))

    def fetch_files(self, files: Iterable[str]) -> None:
        if missing_files := self._get_missing_files(files):
            self._download_files(missing_files, self.commit, "is on the Hub, but the download failed for")

    def _get_missing_files(self, files: Iterable[str]) -> list[str]:
        return [file for file in files if not (self.directory / file).is_file()]

    def _download_files(self, files: list[str], revision: str | None, error_text: str) -> Path:
        patterns = [glob.escape(file) for file in files]
        try:
            return Path(snapshot_download(self.repository, revision=revision, allow_patterns=patterns))
        except Exception as error:  # the client's errors and its HTTP library's share no other base class
            reason = " ".join(line for line in str(error).splitlines() if line.strip())
            raise InputError(f"{self.repository} {error_text} {', '.join(files)}: {reason}") from None
