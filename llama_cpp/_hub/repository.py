"""One commit of a Hub repository: what it holds, and its files on this disk."""

import contextlib
import gc
import json
import os
import re
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

from .._errors import RepositoryError

Folder = str | os.PathLike[str]
_Listings = dict[str, list[str]]  # the files of each commit, the newest first
_T = TypeVar("_T")

_COMMIT = re.compile("[0-9a-f]{40}")


class Repository:
    """The Hub is asked once for the commit. All files come from that one, even if the branch moves meanwhile."""

    def __init__(self, repo_id: str, revision: str | None, local_dir: Folder | None, cache_dir: Folder | None) -> None:
        try:
            from huggingface_hub import constants
            from huggingface_hub.file_download import repo_folder_name
        except ImportError as error:
            raise ImportError(
                "Llama.from_pretrained requires the huggingface-hub package: `pip install huggingface-hub`."
            ) from error

        folder_name = repo_folder_name(repo_id=repo_id, repo_type="model")  # validates the id
        self.id = repo_id
        self._revision = revision or "main"
        self._local_dir = None if local_dir is None else Path(local_dir).expanduser()
        self._cache_dir = Path(constants.HF_HUB_CACHE if cache_dir is None else cache_dir).expanduser()
        self._cached = self._cache_dir / folder_name
        self._ref = self._cached / "refs" / self._revision
        records = self._cached if self._local_dir is None else self._local_dir / ".cache" / folder_name
        self._record = records / "listings" / f"{quote(self._revision, safe='')}.json"

        self.conversions = (self._local_dir or self._cached) / "gguf"
        self.outage: str | None = None  # why the Hub gave no listing
        (self.commit, self.files), *self._older = self._list().items()

    def take(self, get: Callable[[], _T]) -> _T:
        """What `get` fetches. Without the Hub, that comes from the newest commit of which all of it is cached."""
        try:
            for older in self._older:
                with contextlib.suppress(RepositoryError):
                    return get()
                self.commit, self.files = older
            result = get()
            self._remember()
            return result
        finally:
            if self.outage is not None:
                # After a failed connection, urllib3's cycles hold the caller's frame, and would hold its model too.
                gc.collect()

    def fetch(self, names: Iterable[str], *, into_cache: bool = False) -> list[str]:
        from huggingface_hub import hf_hub_download

        paths = []
        for name in names:
            try:
                path = hf_hub_download(
                    self.id,
                    name,
                    revision=self.commit,
                    cache_dir=self._cache_dir,
                    local_dir=None if into_cache else self._local_dir,
                    local_files_only=self.outage is not None,
                )
            except FileNotFoundError as error:
                if self.outage is None:
                    raise
                raise self.not_cached(name) from error
            paths.append(path)
        return paths

    def _remember(self) -> None:
        """Keep the listing for a day without network. This comes last, so it never names a half-fetched commit."""
        if self.outage is not None:
            return
        with contextlib.suppress(OSError):  # A read-only cache is still of use.
            _write(self._record, json.dumps({self.commit: self.files} | self._recorded()))
            # The Hub's client writes no ref for a download by commit, and prunes snapshots that have none.
            if self._revision != self.commit and (self._cached / "snapshots" / self.commit).is_dir():
                _write(self._ref, self.commit)

    def not_cached(self, what: str) -> RepositoryError:
        return RepositoryError(
            f"The cache lacks {what} of {self.id}, and the Hub did not list that repository at {self._revision}. "
            f"Check the name, the network, HF_HUB_OFFLINE and, for a private model, HF_TOKEN. {self.outage}"
        )

    def _list(self) -> _Listings:
        from huggingface_hub import HfApi, constants

        try:
            info = HfApi().model_info(self.id, revision=self._revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except Exception as error:  # Its classes differ with the client's version and HTTP library.
            self.outage = f"{type(error).__name__}: {error}"
            if listings := self._recall():
                return listings
            raise self.not_cached("the files") from error
        if not _COMMIT.fullmatch(info.sha or ""):
            raise RepositoryError(f"The Hub named no commit for {self.id}, but {info.sha!r}. Check HF_ENDPOINT.")
        names = [sibling.rfilename for sibling in info.siblings or ()]
        return {str(info.sha): sorted(name for name in names if _stays_inside(name))}

    def _recorded(self) -> _Listings:
        try:
            record = json.loads(self._record.read_text())
        except (OSError, ValueError):
            return {}
        return {commit: files for commit, files in record.items() if _COMMIT.fullmatch(commit)}

    def _recall(self) -> _Listings:
        listings = self._recorded()
        if self._local_dir is not None:
            return listings
        # Another program's downloads. Only GGUF files count: nothing says that a checkpoint is complete.
        commit = self._ref.read_text() if self._ref.is_file() else self._revision
        snapshot = self._cached / "snapshots" / commit
        files = sorted(path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf"))
        if files:
            listings.setdefault(commit, files)
        return listings


def _stays_inside(name: str) -> bool:
    return not {"", ".."} & set(re.split(r"[/\\]", name))


def _write(path: Path, text: str) -> None:
    if path.is_file() and path.read_bytes() == text.encode():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}")
    try:
        draft.write_text(text)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
