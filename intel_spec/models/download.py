"""Downloads from the hub, with errors that name the cure. A folder never imports this."""

import contextlib
import inspect
import json
import posixpath
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import (
    HfApi,
    constants,
    get_hf_file_metadata,
    get_session,
    hf_hub_download,
    hf_hub_url,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.file_download import REGEX_COMMIT_HASH, repo_folder_name
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    hf_raise_for_status,
)
from tqdm import tqdm

from intel_spec.environment import cache_root
from intel_spec.errors import ModelError, summarize
from intel_spec.models.storage.bundle import read_json
from intel_spec.progress import meter, quiet, say, stage

if TYPE_CHECKING:
    from intel_spec.models.sources import Hub


class RangeError(ModelError):
    """A part of a file did not come, though the whole file still might."""


@dataclass(frozen=True)
class Listing:
    """A listing names the files of a hub repository at one commit, and fetches them by name."""

    name: str
    hub: "Hub"
    commit: str
    sizes: dict[str, int | None]  # by file
    # Set if the files are only those in the download cache. It is the error for any that is not.
    if_partial: ModelError | None = None
    _fetched: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, name: str, hub: "Hub") -> "Listing":
        """Asks the hub once. Without an answer, it goes by what was downloaded before."""
        try:
            if not hub.local_files_only:
                return cls._ask(name, hub)
            failure = None
        except Exception as error:  # the hub's HTTP client has errors of its own
            failure = error
        is_final = isinstance(failure, HFValidationError | RevisionNotFoundError)
        if is_final or hub.force_download or not (listing := cls._recall(name, hub, failure)):
            raise _explain(name, hub, failure) from failure
        if failure and not constants.HF_HUB_OFFLINE:
            say(f"The hub did not list {name} ({summarize(failure)}). Using its last download.")
        return listing

    @property
    def folder(self) -> Path:
        return _storage(self.name, self.hub) / "snapshots" / self.commit

    @property
    def is_offline(self) -> bool:
        return bool(self.hub.local_files_only or constants.HF_HUB_OFFLINE)

    def find(self, patterns: Iterable[str], nested: bool = True) -> list[str]:
        """Patterns and names count from the subfolder."""
        prefix, patterns = posixpath.join(self.hub.subfolder, ""), list(patterns)
        names = (name.removeprefix(prefix) for name in self.sizes if name.startswith(prefix))
        return [
            name
            for name in names
            if (nested or "/" not in name) and any(fnmatchcase(name, each) for each in patterns)
        ]

    def fetch(self, names: Iterable[str], has_weights: bool) -> None:
        """Small files come first, so that a folder with weights has all that they need."""
        files = [posixpath.join(self.hub.subfolder, name) for name in names]
        due = sorted(filter(self._is_due, files), key=lambda file: self.sizes[file] or 0)
        total = sum(map(self._known_size, due)) if has_weights else 0
        with contextlib.ExitStack() as stack:
            advance = None
            if due and has_weights and not self.is_offline:
                size = f" ({total / 1e6:,.0f} MB)" if total else ""
                stack.enter_context(stage(f"Downloading {self.name}{size}"))
                advance = stack.enter_context(meter(total or None, "B"))
            for file in due:
                self._download(file, advance)
        # Offline, a branch leads to the last commit whose weights have come.
        branch = _branch_file(self.name, self.hub)
        if files and branch.name != self.commit and (has_weights or not branch.exists()):
            _write_if_possible(branch, self.commit)

    def lacks(self, names: Iterable[str]) -> bool:
        return any(self._is_due(posixpath.join(self.hub.subfolder, name)) for name in names)

    def bytes_due(self, names: Iterable[str]) -> int:
        files = (posixpath.join(self.hub.subfolder, name) for name in names)
        return sum(map(self._known_size, filter(self._is_due, files)))

    def size_of(self, name: str) -> int:
        if (size := self.sizes[posixpath.join(self.hub.subfolder, name)]) is None:
            raise RangeError(
                f"The hub lists no size for {name} in {self.name}. Download the model."
            )
        return size

    def read(self, name: str, begin: int, end: int) -> bytes:
        """Fetches a range of a file, and keeps nothing."""
        file = posixpath.join(self.hub.subfolder, name)
        headers = build_hf_headers(token=self.hub.token)
        headers |= {"Range": f"bytes={begin}-{end - 1}", "Accept-Encoding": "identity"}
        try:
            with (
                quiet(),
                _get(hf_hub_url(self.name, file, revision=self.commit), headers) as answer,
            ):
                hf_raise_for_status(answer)
                if answer.status_code != HTTPStatus.PARTIAL_CONTENT:  # the whole file would follow
                    raise ValueError("the server sends no parts of files")
                data = answer.read() if hasattr(answer, "read") else answer.content
            if len(data) != end - begin:
                raise ValueError(f"{len(data)} of {end - begin} bytes came")
        except GatedRepoError as error:
            raise _explain(self.name, self.hub, error) from None
        except Exception as error:  # the hub's HTTP client has errors of its own
            raise RangeError(
                f"The hub did not supply the header of {file} in {self.name} "
                f"({summarize(error)}). Check the connection, or download the model."
            ) from error
        return bytes(data)

    def _known_size(self, file: str) -> int:
        """A mirror may list no sizes. If it does not tell this one either, it counts as 0."""
        if self.sizes[file] is None and not self.is_offline:
            url = hf_hub_url(self.name, file, revision=self.commit)
            with contextlib.suppress(Exception), quiet():  # the download will name the fault
                self.sizes[file] = get_hf_file_metadata(url, token=self.hub.token).size
        return self.sizes[file] or 0

    def _is_due(self, file: str) -> bool:
        if self.hub.force_download:
            return file not in self._fetched
        return not (self.folder / file).is_file()

    def _download(self, file: str, advance: Callable[[float], None] | None) -> None:
        names = "token", "cache_dir", "local_files_only", "force_download"
        options = {name: getattr(self.hub, name) for name in names}
        if advance and "tqdm_class" in inspect.signature(hf_hub_download).parameters:  # from 1.1
            options["tqdm_class"] = _reporting_to(advance)
        try:
            with quiet():
                hf_hub_download(self.name, file, revision=self.commit, **options)
        except GatedRepoError as error:
            raise _explain(self.name, self.hub, error) from None
        except Exception as error:  # the hub's HTTP client has errors of its own
            if self.is_offline:
                raise ModelError(
                    f"The download of {self.name} is not whole: it lacks {file}. "
                    "Run this once with a connection, without local_files_only or HF_HUB_OFFLINE."
                ) from None
            raise ModelError(
                f"The download of {file} from {self.name} failed "
                f"({summarize(error.__cause__ or error)}). "
                "Check the connection and the free disk space, and run this again."
            ) from error
        self._fetched.add(file)

    @classmethod
    def _ask(cls, name: str, hub: "Hub") -> "Listing":
        with quiet():
            found = HfApi().model_info(
                name,
                revision=hub.revision,
                files_metadata=True,
                token=hub.token,
                timeout=constants.HF_HUB_ETAG_TIMEOUT,  # or a silent network would hold it forever
            )
        if not REGEX_COMMIT_HASH.match(found.sha or "") or not found.siblings:
            raise ValueError("its answer names no commit or no files")
        sizes = {each.rfilename: each.size for each in found.siblings}
        _write_if_possible(_listing_file(str(found.sha)), json.dumps(sizes))
        return cls(name, hub, str(found.sha), sizes)

    @classmethod
    def _recall(cls, name: str, hub: "Hub", failure: Exception | None) -> "Listing | None":
        commit = hub.revision or ""
        with contextlib.suppress(OSError, ValueError):
            commit = _branch_file(name, hub).read_text("ascii").strip()
        try:
            listing = cls(name, hub, commit, {})
            if not (REGEX_COMMIT_HASH.match(commit) and listing.folder.is_dir()):
                return None
        except HFValidationError:
            return None
        with contextlib.suppress(ModelError):
            return replace(listing, sizes=read_json(_listing_file(commit)))
        files = filter(Path.is_file, listing.folder.rglob("*"))
        reason = summarize(failure) if failure else "local_files_only is set"
        return replace(
            listing,
            sizes=dict.fromkeys(file.relative_to(listing.folder).as_posix() for file in files),
            if_partial=ModelError(
                f"The download of {name} is not whole, and the hub did not supply the rest "
                f"({reason}). Run this again with a connection."
            ),
        )


def _get(url: str, headers: dict[str, str]) -> Any:
    """Leaves the body unread. The hub's library uses httpx from 1.0, and requests before."""
    client: Any = get_session()
    options = {"headers": headers, "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT}
    if callable(client.stream):
        return client.stream("GET", url, **options)
    return client.get(url, stream=True, **options)


def _storage(name: str, hub: "Hub") -> Path:
    cache = Path(hub.cache_dir or constants.HF_HUB_CACHE).expanduser().resolve()
    return cache / repo_folder_name(repo_id=name, repo_type="model")


def _branch_file(name: str, hub: "Hub") -> Path:
    """The hub's cache notes there which commit a branch or a tag stood for."""
    return _storage(name, hub) / "refs" / (hub.revision or "main")


def _listing_file(commit: str) -> Path:
    return cache_root() / "listings" / f"{commit}.json"


def _write_if_possible(file: Path, text: str) -> None:
    """A cache may be read-only, and serves all the same."""
    with contextlib.suppress(OSError):
        if not file.is_file() or file.read_bytes() != text.encode():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(text.encode())


def _reporting_to(advance: Callable[[float], None]) -> type:
    class Bar(tqdm):  # type: ignore[type-arg]
        def __init__(self, *_: Any, initial: int = 0, **__: Any) -> None:
            super().__init__(disable=True)
            advance(initial)

        def update(self, n: float | None = 1) -> None:
            advance(n or 0)

    return Bar


def _explain(name: str, hub: "Hub", error: Exception | None) -> ModelError:
    match error:
        case None:
            message = (
                f"There is no folder {name}, and it is not in the download cache. "
                "Check the name, or drop local_files_only."
            )
        case RevisionNotFoundError():
            message = f"{name} has no revision {hub.revision}. Check its name."
        case HFValidationError():
            message = f"There is no folder {name}, and it is no hub id. Check the name."
        case GatedRepoError():
            message = (
                f"{name} is gated. Accept its licence on its hub page, then run `hf auth login`."
            )
        case RepositoryNotFoundError():
            message = (
                f"There is no folder or hub model named {name}. "
                "Check the name; for a private model, run `hf auth login`."
            )
        case _:
            message = (
                f"There is no folder {name}, and the hub did not supply it ({summarize(error)}). "
                "Check the name and the connection."
            )
    return ModelError(message)
