"""Uploading an export to the Hugging Face Hub, in one commit."""

import contextlib
import logging
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxlm.errors import InputError, JaxlmError, StorageError, in_a_line

log = logging.getLogger(__name__)

_CARD = "README.md"
_LOG_IN = "run `hf auth login`, or set HF_TOKEN, with a token that can write"


class HubRepository:
    """A model's repository, which need not exist yet. Opening one checks the name and the token, and changes nothing.

    `replaces` matches the names of an earlier export's files. They must all go, since a stale shard could be loaded.
    """

    def __init__(self, name: Any, replaces: re.Pattern[str], overwrite: bool) -> None:
        from huggingface_hub import HfApi, errors, get_token, utils

        try:
            utils.validate_repo_id(name if isinstance(name, str) and "/" in name else "")
        except errors.HFValidationError:
            raise InputError(f"--push takes OWNER/NAME, of letters, digits and `-_.`, not {name!r:.200}") from None
        if not (token := get_token()):
            raise InputError(f"cannot push to {name}: you are not logged in to the Hub; {_LOG_IN}")
        self.name, self._api = name, HfApi(token=token)
        with self._explained():
            if self._api.whoami().get("auth", {}).get("accessToken", {}).get("role") == "read":
                raise InputError(f"cannot push to {name}: your token can only read; {_LOG_IN}")
            self._is_new = not self._api.repo_exists(name)
            files = [] if self._is_new else self._api.list_repo_files(name)
        self._earlier = list(filter(replaces.fullmatch, files))
        self._keeps_card = _CARD in files and not overwrite
        if self._earlier and not overwrite:
            raise InputError(
                f"{name} on the Hub already holds {self._earlier[0]}; choose another name, "
                "or replace it with --overwrite (overwrite=True in Python)"
            )

    def create(self) -> None:
        """Call it before the costly work: it shows whether the token may write under that owner."""
        if self._is_new:
            with self._explained():
                self._api.create_repo(self.name, private=True, exist_ok=True)  # publishing cannot be taken back

    def upload(self, path: Path, card: str) -> None:
        """Uploads a file, or a folder's files."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        files: dict[str, Any] = {file.name: file for file in (sorted(path.iterdir()) if path.is_dir() else [path])}
        if not self._keeps_card:
            files[_CARD] = card.encode()
        log.info(f"Uploading {path} to {self.name}")
        retry = f"Push again with --overwrite, or with `hf upload {self.name} {shlex.quote(str(path))}`"
        with self._explained(f"\nThe export in {path} is complete. {retry}."):
            operations: list[Any] = [CommitOperationDelete(name) for name in self._earlier if name not in files]
            operations += [CommitOperationAdd(name, content) for name, content in files.items()]
            self._api.create_commit(self.name, operations, commit_message=f"Upload {path.name} from jaxlm")
        privacy = ", as a private repository; make it public in its settings" if self._is_new else ""
        kept = f". Its {_CARD} is kept; --overwrite replaces that too" if self._keeps_card else ""
        log.info(f"Pushed to {self._api.endpoint}/{self.name}{privacy}{kept}")

    @contextlib.contextmanager
    def _explained(self, advice: str = "") -> Iterator[None]:
        try:
            yield
        except JaxlmError:
            raise
        except Exception as error:  # each version of the Hub's client has its own transport errors
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403):
                cause = "the Hub does not accept your token" if status == 401 else "your token may not write there"
                raise InputError(f"cannot push to {self.name}: {cause}; {_LOG_IN}{advice}") from None
            raise StorageError(f"cannot push to {self.name}: {in_a_line(error)}{advice}") from None
