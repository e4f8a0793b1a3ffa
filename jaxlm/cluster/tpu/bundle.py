"""All that a pod needs, in one archive: this very code, the config as it was resolved here, and pinned packages."""

import hashlib
import importlib.metadata
import io
import json
import pprint
import re
import shlex
import sys
import tarfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from jaxlm.config import Config
from jaxlm.config.fields import flatten

_PACKAGE = Path(__file__).parents[2]
_EXTRA = re.compile(r"(.*?)\s*(?:;|and)\s*extra == .(\S+).")


def digest(config: Config) -> str:
    return hashlib.sha256(_config_file(config).encode()).hexdigest()[:12]


def shared_files(config: Config) -> dict[str, bytes]:
    """What every host gets, by path."""
    code = (path for path in sorted(_PACKAGE.rglob("*")) if path.is_file() and "__pycache__" not in path.parts)
    installed = {found.name.lower(): found.version for found in reversed(list(importlib.metadata.distributions()))}
    texts = {
        "config.py": _config_file(config),
        "requirements.txt": "\n".join(_requirements(["tpu", *(config.log.to or ())])),
        "constraints.txt": "\n".join(f"{name}=={version}" for name, version in sorted(installed.items())),
        "python-version": "{}.{}".format(*sys.version_info),
    }
    files = {f"jaxlm/{path.relative_to(_PACKAGE).as_posix()}": path.read_bytes() for path in code}
    return files | {name: f"{text}\n".encode() for name, text in texts.items()}


def write_bundle(
    path: Path, shared: Mapping[str, bytes], key: bytes, keeper: Mapping[str, object], supervisor: Mapping[str, object]
) -> None:
    """The last three stay on the first host: its ssh key for the others, and settings for keeper.sh and on_pod.py."""
    settings = (f"{name}={_for_bash(value)}\n" for name, value in keeper.items())
    files = {f"shared/{name}": content for name, content in shared.items()}
    files |= {"key": key, "keeper.settings": "".join(settings).encode(), "pod.json": json.dumps(supervisor).encode()}
    path.touch(0o600)  # scp keeps the mode
    with tarfile.open(path, "w:gz") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size, entry.mode = len(content), 0o600
            archive.addfile(entry, io.BytesIO(content))


def _config_file(config: Config) -> str:
    imports = "from jaxlm import Config\nfrom jaxlm.config.fields import override\n"
    return f"{imports}\nconfig = override(Config(), {pprint.pformat(flatten(config))})"


def _requirements(extras: Sequence[str]) -> list[str]:
    """jaxlm's own, and those of some of its extras."""
    lines = [(line, _EXTRA.fullmatch(line)) for line in importlib.metadata.requires("jaxlm") or ()]
    return [extra[1] if extra else line for line, extra in lines if not extra or extra[2] in extras]


def _for_bash(value: object) -> str:
    return f"({shlex.join(value)})" if isinstance(value, list) else shlex.quote(str(value))
