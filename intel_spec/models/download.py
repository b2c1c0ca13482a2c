"""Downloads from the hub, with errors that name the cure. A folder never imports this."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from tqdm import tqdm

from intel_spec.errors import ModelError, summarize


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        options.pop("name", None)  # for the hub's own bars
        options["disable"] = True
        super().__init__(*arguments, **options)


def download(name: str, shows_progress: bool, **options: Any) -> Path:
    if not shows_progress:
        options["tqdm_class"] = _NoBar
    try:
        return Path(snapshot_download(name, **options))
    except RevisionNotFoundError:
        raise ModelError(f"{name} has no revision {options['revision']}. Check its name.") from None
    except HFValidationError:
        raise ModelError(
            f"There is no folder {name}, and it is no hub id. Check the name."
        ) from None
    except GatedRepoError:
        raise ModelError(
            f"{name} is gated. Accept its licence on its hub page, then run `hf auth login`."
        ) from None
    except RepositoryNotFoundError:
        raise ModelError(
            f"There is no folder or hub model named {name}. "
            "Check the name; for a private model, run `hf auth login`."
        ) from None
    except LocalEntryNotFoundError as error:
        if options["local_files_only"]:
            raise ModelError(
                f"There is no folder {name}, and it is not in the download cache. "
                "Check the name, or drop local_files_only."
            ) from None
        raise ModelError(
            f"There is no folder {name}, and the hub did not supply it "
            f"({summarize(error.__cause__ or error)}). Check the name and the connection."
        ) from error
    except Exception as error:  # the hub's HTTP client has errors of its own
        raise ModelError(
            f"Cannot download {name} ({summarize(error)}). "
            "Check the name, the connection and the free disk space."
        ) from error
