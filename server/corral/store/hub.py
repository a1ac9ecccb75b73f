"""Files from the Hugging Face hub, kept in its cache."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import (
    HfApi,
    constants,
    errors,
    hf_hub_download,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]

from corral.errors import ModelError
from corral.store.files import Files, LocalFiles
from corral.store.progress import Advance, note, progress

_UNREACHABLE = (
    httpx.HTTPError,
    errors.LocalEntryNotFoundError,
    errors.OfflineModeIsEnabled,
    errors.RevisionResolutionError,
)
_SIGN_IN = "set HF_TOKEN or run `hf auth login`"
_SMALLEST_BYTES_WITH_PROGRESS = 5_000_000


@contextmanager
def open_repository(repository: str) -> Iterator[Files]:
    """The repository's files or, when the hub is out of reach, those of them in the cache."""
    try:
        files = HubFiles(repository)
    except ModelError as error:
        failure = error
    else:
        yield files
        return

    try:
        snapshot = snapshot_download(repository, allow_patterns=[], local_files_only=True)
    except errors.LocalEntryNotFoundError:
        raise failure from None
    note(f"Using the cached files of {repository}. {failure}")
    try:
        yield LocalFiles(Path(snapshot))
    except ModelError as error:
        raise ModelError(f"{failure} With only the cached files: {error}") from error


class HubFiles:
    """The files on a repository's main branch, as it is now."""

    def __init__(self, repository: str) -> None:
        api = HfApi()
        self._repository = repository
        self.downloads: list[Path] = []
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        try:
            # This call comes first because, unlike the others, it fails at once with no network.
            info = api.model_info(repository, timeout=timeout, files_metadata=True)
            # The revision is pinned, so that a push during the download cannot mix two versions.
            self._revision = api.resolve_revision(repository)
        except _UNREACHABLE as error:
            raise _explain(error) from error
        self.commit = self._revision.resolved
        # A mirror may give no ids, and then every commit counts as a change to every file.
        self.ids: Mapping[str, str] = {
            file.rfilename: file.blob_id or self.commit for file in info.siblings or ()
        }
        self.names = frozenset(self.ids)
        self.sizes = {f.rfilename: f.size for f in info.siblings or () if f.size is not None}
        self.parameters = info.safetensors.total if info.safetensors else None

    def get(self, name: str) -> Path:
        meter = _meter_class(f"Downloading {Path(self._repository).name}/{name}")
        cached = try_to_load_from_cache(self._repository, name, revision=self.commit)
        try:
            path = hf_hub_download(
                self._repository, name, revision=self._revision, tqdm_class=meter
            )
        except _UNREACHABLE as error:
            raise _explain(error) from error
        except OSError as error:
            raise ModelError(
                f"Cannot save {name} in the Hugging Face cache: {error.strerror or error}. "
                "HF_HOME moves the cache."
            ) from error
        if not isinstance(cached, str):
            self.downloads.append(Path(path))
        return Path(path)


def _explain(error: Exception) -> ModelError:
    if isinstance(error, errors.GatedRepoError):
        return ModelError(
            f"The repository is gated. Ask for access on its Hugging Face page, then {_SIGN_IN}."
        )
    if isinstance(error, errors.RepositoryNotFoundError):
        return ModelError(
            "There is no such folder here and no such repository on Hugging Face. "
            f"If it is private, {_SIGN_IN}."
        )
    if isinstance(error, errors.HfHubHTTPError):
        status = f"{error.response.status_code} {error.response.reason_phrase}"
        return ModelError(f"Hugging Face answered {status}: {error.server_message or 'no reason'}.")
    if isinstance(error.__cause__, errors.HfHubHTTPError):
        return _explain(error.__cause__)
    return ModelError(f"Cannot reach Hugging Face ({error.__cause__ or error}).")


def _meter_class(title: str) -> type[Any]:
    class Meter(ExitStack):
        """As much of tqdm as the hub's downloaders call, over HTTP and over Xet."""

        def __init__(self, *, total: int | None = None, **_: object) -> None:
            super().__init__()
            self.total = total
            self.update: Advance = _ignore
            if total is None or total >= _SMALLEST_BYTES_WITH_PROGRESS:
                self.update = self.enter_context(progress(title, total))

        update_transfer = set_postfix_str = set_transfer_postfix_str = refresh = _ignore

    return Meter


def _ignore(*_: object, **__: object) -> None:
    pass
