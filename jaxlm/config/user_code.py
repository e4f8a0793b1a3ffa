"""The user's own Python source, and how it travels from `jaxlm launch` to the workers.

The launcher reads the source once. Each worker imports that copy from memory, under the original file names. So a host
needs no shared folder, an edit cannot reach a restarted worker, and `__file__` still leads to the user's data files.
"""

import ast
import contextlib
import importlib.abc
import importlib.util
import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import types
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, NamedTuple, Self

from jaxlm.config.imports import extend_import_path, import_object, is_import_path, user_folders
from jaxlm.config.sections import Config
from jaxlm.errors import InputError, in_a_line

_DESCRIPTOR_VARIABLE = "JAXLM_USER_CODE_FD"
_NAMESPACE = "# a namespace package"
_CHECK = "import sys; sys.path[:] = sys.argv[2:]; from jaxlm.config import user_code; user_code._check(sys.argv[1])"


class Module(NamedTuple):
    path: str  # on the launcher's machine
    source: str

    @property
    def is_package(self) -> bool:
        return os.path.basename(self.path) == "__init__.py"


@dataclass(frozen=True)
class UserCode:
    modules: dict[str, Module] = field(default_factory=dict)  # by import name
    config_files: dict[str, str] = field(default_factory=dict)  # source, by the path that was given

    def to_json(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        saved = json.loads(text)
        return cls({name: Module(*module) for name, module in saved["modules"].items()}, saved["config_files"])


_launched = UserCode()  # what this process got from its launcher
_recorders: list[dict[str, str]] = []


# Finding the code to send.


def import_paths(config: Config) -> dict[str, str]:
    """The config's fields that hold an import path."""
    fields = {"optim.name": config.optim.name, "objective.name": config.objective.name}
    fields["model.block"] = config.model.block or ""
    return {setting: path for setting, path in fields.items() if is_import_path(path)}


def user_source_files(config: Config) -> dict[str, str]:
    """The source of the user's modules that the config names, and of those that they import, by module name.

    Nothing is imported. In a launched worker, this is the source that the launcher sent.
    """
    return {name: module.source for name, module in _find_modules(_named_modules(config)).items()}


def required_libraries(config: Config) -> list[str]:
    """The third-party packages that the config names, or that the user's modules import at their top level."""
    found = _search(_named_modules(config), top_level_only=True)
    packages = {name for name, module in found.items() if module is None and "." not in name}
    return sorted(packages - {"jaxlm", *sys.stdlib_module_names})


@contextlib.contextmanager
def recording_config_files() -> Iterator[UserCode]:
    """Collects the config files that are read inside the block, and the user's modules that they import."""
    code, before = UserCode(), set(sys.modules)
    _recorders.append(code.config_files)
    try:
        yield code
    finally:
        _recorders.pop()
    imported = [name for source in code.config_files.values() for name in _imports(source, "")]
    code.modules.update(_find_modules([*imported, *(set(sys.modules) - before)]))


def with_named_modules(code: UserCode, config: Config) -> UserCode:
    """Adds the user's modules that the config names. Refuses an import path that does not import.

    The import is tried in a child process on the CPU, so that the user's code cannot open an accelerator.
    """
    if not (paths := import_paths(config)):
        return code
    extend_import_path()
    command = [sys.executable, "-c", _CHECK, json.dumps(paths), *sys.path]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    child = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
    try:
        answer = json.loads(child.stdout.rpartition(b"\x1e")[2])
        problems, imported = answer["problems"], answer["imported"]
    except (ValueError, LookupError, TypeError):
        last_line = child.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise InputError(
            f"importing {', '.join(paths.values())} ended Python with code {child.returncode}. {last_line}".strip()
        ) from None
    if problems:
        raise InputError(*problems)
    return UserCode(code.modules | _find_modules([*_named_modules(config), *imported]), code.config_files)


def _check(paths: str) -> None:
    """The child process of `with_named_modules`. It also sees imports that no import statement names."""
    problems, before = list[str](), set(sys.modules)
    for setting, path in json.loads(paths).items():
        try:
            import_object(setting, path)
        except InputError as error:
            problems += error.args
    print("\x1e" + json.dumps({"problems": problems, "imported": list(set(sys.modules) - before)}))


def _named_modules(config: Config) -> list[str]:
    """As `module.attribute` is not a module, the search for it finds just `module`."""
    return [path.partition(":")[0] for path in import_paths(config).values()]


def _find_modules(names: Iterable[str]) -> dict[str, Module]:
    """Those of `names` that are the user's, with their parent packages and whatever else of the user's they import."""
    modules = {name: module for name, module in sorted(_search(names).items()) if module}
    parents = {name.rpartition(".")[0] for name in modules}
    # A data folder such as `wandb/` passes for an empty namespace package, and must not hide the library on a host.
    return {name: module for name, module in modules.items() if module.source != _NAMESPACE or name in parents}


def _search(names: Iterable[str], top_level_only: bool = False) -> dict[str, Module | None]:
    """Follows import statements through the user's modules. A name that is not one of those maps to None."""
    extend_import_path()
    found: dict[str, Module | None] = {}
    pending = list(names)

    def find(name: str) -> Module | None:
        if name not in found:
            parent = name.rpartition(".")[0]
            package = find(parent) if parent else None
            is_possible = not parent or (package and package.is_package)
            found[name] = module = _read_module(name, package) if is_possible else None
            if module:
                pending.extend(_imports(module.source, name if module.is_package else parent, top_level_only))
        return found[name]

    while pending:
        find(pending.pop())
    return found


def _read_module(name: str, package: Module | None) -> Module | None:
    """None for a library, a compiled extension, or a name that is not a module."""
    if name in _launched.modules:
        return _launched.modules[name]
    if name in ("", "jaxlm", *sys.builtin_module_names):
        return None
    spec = PathFinder.find_spec(name.rpartition(".")[2], [os.path.dirname(package.path)] if package else None)
    if spec is None:
        return None
    # A folder without an __init__.py is a namespace package, which has no origin.
    locations = [Path(location).absolute() for location in spec.submodule_search_locations or [spec.origin or ""]]
    if not (package or all(_is_user_folder(location.parent) for location in locations)):
        return None
    if spec.origin is None:
        return Module(str(locations[0] / "__init__.py"), _NAMESPACE)
    if not spec.origin.endswith(".py"):
        return None
    try:
        return Module(os.path.abspath(spec.origin), importlib.util.decode_source(Path(spec.origin).read_bytes()))
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read the module {spec.origin}: {in_a_line(error)}") from None


def _is_user_folder(folder: Path) -> bool:
    """Whether this entry of `sys.path` is in the working folder or a config's folder, and holds no libraries."""
    folder, roots = folder.resolve(), [Path(root).resolve() for root in (os.getcwd(), *user_folders)]
    if folder in roots:
        return True
    if folder.name in ("site-packages", "dist-packages") or folder == Path(sysconfig.get_path("stdlib")).resolve():
        return False
    return any(map(folder.is_relative_to, roots)) and not any(folder.glob("*.dist-info"))


def _imports(source: str, package: str, top_level_only: bool = False) -> Iterator[str]:
    """Every name that the import statements of a module in `package` could load."""
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # reported when the module is imported, if it ever is
        return
    for node in tree.body if top_level_only else ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with contextlib.suppress(ImportError):  # a relative import outside any package
                base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{base}.{alias.name}" for alias in node.names)


# Reading config files.


def is_config_file(path: Path) -> bool:
    return str(path) in _launched.config_files or os.path.isfile(path)


def run_config_file(path: Path) -> dict[str, Any]:
    """Runs a Python config file, and returns its globals. A launched worker runs the source that the launcher sent."""
    if (source := _launched.config_files.get(str(path))) is None:
        source = importlib.util.decode_source(path.read_bytes())
    for recorder in _recorders:
        recorder[str(path)] = source
    module = sys.modules["<config>"] = types.ModuleType("<config>")  # dataclasses look their module up by name
    module.__file__ = str(path)
    exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    return vars(module)


# Sending the code to a worker.


def start_with_user_code(
    command: Sequence[str], environment: Mapping[str, str], user_code: str, **options: Any
) -> subprocess.Popen[bytes]:
    """Starts a worker, which inherits `user_code` in an unnamed file. `options` are those of `Popen`."""
    with tempfile.TemporaryFile() as file:
        file.write(user_code.encode())
        file.seek(0)
        environment = {**environment, _DESCRIPTOR_VARIABLE: str(file.fileno())}
        return subprocess.Popen(command, env=environment, pass_fds=[file.fileno()], **options)


def receive_user_code() -> None:
    """The worker's end of `start_with_user_code`. Does nothing in any other process."""
    if descriptor := os.environ.pop(_DESCRIPTOR_VARIABLE, None):
        with open(int(descriptor), "rb") as file:
            if text := file.read():
                use_user_code(UserCode.from_json(text))


def use_user_code(code: UserCode) -> None:
    """From now on, this process takes these modules and config files from `code`, whatever is on its disk."""
    _launched.modules.update(code.modules)
    _launched.config_files.update(code.config_files)
    sys.meta_path.insert(0, _Importer())


class _Importer(importlib.abc.MetaPathFinder, importlib.abc.ExecutionLoader):
    """Imports the modules that the launcher sent. It comes before Python's own finders."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return importlib.util.spec_from_loader(name, self) if name in _launched.modules else None

    def get_filename(self, name: str) -> str:
        return _launched.modules[name].path

    def get_source(self, name: str) -> str:
        return _launched.modules[name].source

    def is_package(self, name: str) -> bool:
        return _launched.modules[name].is_package

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()  # for `pkgutil.get_data`
