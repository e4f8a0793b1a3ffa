"""The files of a Hugging Face model or tokenizer, in a local folder or downloaded from the Hub."""

import errno
import glob
import json
import logging
import os
import re
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxlm.config.sections import READER_VERSION
from jaxlm.errors import InputError, StorageError, did_you_mean

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")
_WAITS = (1, 2, 4, 8, 16, 32)  # seconds before each new try
_LONGEST_WAIT = 300  # the Hub counts requests over five minutes
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


class ModelFolder:
    def __init__(self, name: str, wanted: Sequence[str], version: int = READER_VERSION) -> None:
        """`name` is a path, or `owner/name[@revision]`, of which the files that match `wanted` are downloaded.

        `version` is the `data.reader_version` by whose rules the files are to be read.
        """
        self.name, self.path, self.version = name, Path(os.path.expanduser(name)), version
        self.location = str(self.path.absolute())  # or the Hub id
        self._repository, self._wanted = None, wanted
        if not self.path.is_dir():
            if self.path.exists():
                raise InputError(f"{name} is a file; give the folder that holds the model")
            if not (hub_id := _HUB_ID.fullmatch(name)):
                raise InputError(f"nothing at {name}: give a folder, or a Hub id such as HuggingFaceTB/SmolLM2-135M")
            self._repository, self.location = hub_id[1], name
            self.path = self._download(hub_id[1], hub_id[2], wanted, shows_progress=False)

    def fetch(self, wanted: Sequence[str]) -> None:
        """Downloads the weights' files, from the same commit."""
        if self._repository and not all((self.path / name).exists() for name in wanted):
            log.info(f"Downloading the weights of {self.name}")
            self._download(self._repository, self.path.name, list(map(glob.escape, wanted)), sys.stderr.isatty())

    def has(self, *files: str) -> bool:
        """Whether the folder has any of these files. Asks the Hub only if none has been downloaded."""
        if self._repository and not any((self.path / file).exists() for file in files):
            # The client warns if no pattern matches, so the patterns include files that are already here.
            self._download(self._repository, self.path.name, [*self._wanted, *files], shows_progress=False)
        return any((self.path / file).exists() for file in files)

    def json(self, file: str) -> dict[str, Any]:
        """The object in a file, or an empty one if there is no such file."""
        path = self.path / file
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (ValueError, RecursionError) as error:
            raise InputError(f"{self.name}/{file} is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{self.name}/{file} must hold a JSON object")
        return content

    def _download(self, repository: str, revision: str | None, wanted: Sequence[str], shows_progress: bool) -> Path:
        from huggingface_hub import errors, utils

        class Bar(utils.tqdm):
            """The client's own progress bar is drawn even with nothing to download, and into log files."""

            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": not shows_progress})

        try:
            return self._snapshot(repository, revision=revision, allow_patterns=list(wanted), tqdm_class=Bar)
        except errors.GatedRepoError:
            cause = "it is gated: accept its terms on the Hub, then run `hf auth login`"
        except errors.RevisionNotFoundError:
            cause = f"the Hub has no revision {revision} of it"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "the Hub has no such model; check the name, or for a private one run `hf auth login`"
        except Exception as error:  # each version of the Hub's client has its own transport errors
            if getattr(error, "errno", None) in _DISK_ERRORS:
                raise StorageError(f"cannot download {self.name}: {error}; set HF_HOME to another folder") from None
            if response := _busy_response(error):
                raise StorageError(
                    f"cannot download {self.name}: the Hub keeps answering {response.status_code}; try again later"
                ) from None
            reason = " ".join(str(error.__cause__ or error).split())[:200]
            cause = f"the Hub cannot be reached ({reason}); check the connection, or give a local folder"
        beside = map(str, Path(self.name).parent.glob("*/"))  # a misspelt runs/NAME has the form of a Hub id
        raise InputError(f"{self.name} is not a local folder, and {cause}{did_you_mean(self.name, beside)}")

    def _snapshot(self, repository: str, **options: Any) -> Path:
        """The client retries a file, and falls back on its cache, but looks up the repository only once."""
        from huggingface_hub import errors, snapshot_download

        for tries, wait in enumerate(_WAITS):
            try:
                return Path(snapshot_download(repository, **options))
            except errors.LocalEntryNotFoundError as error:
                if response := _busy_response(error):
                    asked = response.headers.get("Retry-After", "")
                    wait = min(int(asked), _LONGEST_WAIT) if asked.isdecimal() else wait
                    log.warning(f"the Hub answered {response.status_code} for {self.name}; trying again in {wait} s")
                    time.sleep(wait)
                elif tries:  # a lost connection gets one more try, so that being offline fails at once
                    raise
        return Path(snapshot_download(repository, **options))


def _busy_response(error: Exception) -> Any:
    """The 429 or 5xx behind an error of the Hub's client, if there is one."""
    response: Any = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
    return response if response and (response.status_code == 429 or response.status_code >= 500) else None
