"""A model's or a tokenizer's files in Hugging Face's layout: a folder here, or a repository on the Hub."""

import json
import logging
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxlm.errors import InputError, did_you_mean

log = logging.getLogger(__name__)

_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(.+))?")


class ModelFolder:
    def __init__(self, name: str, wanted: Sequence[str]) -> None:
        """`name` is a path, or `owner/name[@revision]`, of which the files that match `wanted` are downloaded."""
        self.name, self.path, self._repository = name, Path(name).expanduser(), None
        if not self.path.is_dir():
            if self.path.exists():
                raise InputError(f"{name} is a file; give the folder that holds the model")
            if not (hub_id := _HUB_ID.fullmatch(name)):
                raise InputError(f"nothing at {name}: give a folder, or a Hub id such as HuggingFaceTB/SmolLM2-135M")
            self._repository = hub_id[1]
            self.path = self._download(hub_id[1], hub_id[2], wanted, shows_progress=False)

    @property
    def location(self) -> str:
        """A name that finds it from any working directory."""
        return self.name if self._repository else str(self.path.absolute())

    def fetch(self, wanted: Sequence[str]) -> None:
        """Downloads the weights' files, from the same commit."""
        if self._repository and not all((self.path / name).exists() for name in wanted):
            log.info(f"Downloading the weights of {self.name}")
            self._download(self._repository, self.path.name, wanted, shows_progress=sys.stderr.isatty())

    def json(self, file: str) -> dict[str, Any]:
        """The object in a file, or an empty one if there is no such file."""
        path = self.path / file
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except ValueError as error:
            raise InputError(f"{path} is not JSON: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold a JSON object")
        return content

    def _download(self, repository: str, revision: str | None, wanted: Sequence[str], shows_progress: bool) -> Path:
        from huggingface_hub import errors, snapshot_download, utils

        class Bar(utils.tqdm):
            """The client's own would be drawn even with nothing to download, and into log files."""

            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": not shows_progress})

        try:
            return Path(snapshot_download(repository, revision=revision, allow_patterns=list(wanted), tqdm_class=Bar))
        except errors.GatedRepoError:
            cause = "it is gated: accept its terms on the Hub, then run `hf auth login`"
        except errors.RevisionNotFoundError:
            cause = f"the Hub has no revision {revision} of it"
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            cause = "the Hub has no such model; check the name, or for a private one run `hf auth login`"
        except Exception as error:  # each version of the Hub's client has its own transport errors
            reason = " ".join(str(error.__cause__ or error).split())[:200]
            cause = f"the Hub cannot be reached ({reason}); check the connection, or give a local folder"
        beside = map(str, Path(self.name).parent.glob("*/"))  # a misspelt runs/NAME has the form of a Hub id
        raise InputError(f"{self.name} is not a folder here, and {cause}{did_you_mean(self.name, beside)}")
