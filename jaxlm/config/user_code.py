"""The user's own code: Python config files, and the block, objective, rewards or optimizer that a config names.

Such a module may be beside the config file or in the working folder. Those folders go last on `sys.path`, so that a
user's file cannot hide a library, and only once an import path is used.

`jaxlm launch` reads the source once. Each worker imports that copy from memory, under the original file names. So a
host needs no shared folder, an edit cannot reach a restarted worker, and `__file__` still leads to the user's data.
"""

import ast
import contextlib
import importlib.abc
import importlib.util
import json
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import sysconfig
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from jaxlm.config.fields import flatten
from jaxlm.errors import InputError, did_you_mean, in_a_line, last_line, refuse

if TYPE_CHECKING:
    from jaxlm.config import Config

DESCRIPTOR_VARIABLE = "JAXLM_USER_CODE_FD"  # a worker inherits its `UserCode` in this open file
_IMPORT_SETTINGS = ("model.block", "objective.name", "objective.rewards", "optim.name")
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


user_folders: list[str] = []  # those of every config that this process has read
_configs_read: dict[str, str] = {}  # their source, by the path that was given
_launched = UserCode()  # what this process got from its launcher


# Import paths.


def is_import_path(text: str) -> bool:
    return bool(re.fullmatch(r"\w+([.:]\w+)+", text))


def import_paths(config: "Config") -> dict[str, tuple[str, ...]]:
    """The config's fields that hold an import path, each with all its values. A list may hold built-in names too."""
    values = flatten(config)
    lists = {name: (value,) if isinstance(value := values[name], str) else value or () for name in _IMPORT_SETTINGS}
    return {name: paths for name, paths in lists.items() if any(map(is_import_path, paths))}


def _each_path(paths: Mapping[str, Sequence[str]]) -> list[tuple[str, str]]:
    return [(setting, path) for setting, values in paths.items() for path in values if is_import_path(path)]


def import_object(setting: str, path: str) -> Any:
    """The object that `path` names. `setting` is the config field that holds the path, for the error message."""
    sys.path[:] = _search_path()  # the folders stay, since a module may import its neighbours later
    try:
        return pkgutil.resolve_name(path)
    except Exception as error:  # it is someone else's code, which can fail in any way
        hint = ""
        if path.endswith(".py"):
            hint = "; give module.Name, not the name of a file"
        elif isinstance(error, ModuleNotFoundError):
            hint = "; install it, or put it beside the config or in the working folder"
        elif isinstance(error, AttributeError):
            hint = _attribute_hint(error)
        raise InputError(f"{setting}: cannot import {path}: {in_a_line(error)}{hint}") from None


@contextlib.contextmanager
def reporting_errors(failure: str, module: str) -> Iterator[None]:
    """Reports an exception of the user's code in one line, with the last line of `module` that it passed through."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # it is someone else's code, which can fail in any way
        frames = traceback.walk_tb(error.__traceback__)
        places = [
            f" at {at.f_code.co_filename}:{line}" for at, line in frames if at.f_globals.get("__name__") == module
        ]
        hint = _attribute_hint(error) if isinstance(error, AttributeError) else ""
        raise InputError(f"{failure}{''.join(places[-1:])}: {in_a_line(error)}{hint}") from None


def _attribute_hint(error: AttributeError) -> str:
    fields = getattr(error.obj, "_fields", None)  # of a named tuple, such as a batch
    return f"; it has {', '.join(fields)}" if fields else did_you_mean(error.name or "", dir(error.obj))


def import_not_allowed(source: str, paths: Mapping[str, Sequence[str]], in_python: str) -> InputError:
    """The error for import paths, by setting, that were read from `source` and that the user has not named again."""
    flags = shlex.join(word for setting, values in paths.items() for word in (f"--{setting}", *values))
    code = " and ".join(path for _, path in _each_path(paths))
    return InputError(
        f"{source} names custom code, {code}. Importing it runs it, so jaxlm needs your "
        f"permission. If you trust the code, add:\n  {flags}\nIn Python, {in_python}."
    )


def search_for_modules_in(*folders: str | Path) -> None:
    """Remembers folders for `import_object` to search. It leaves `sys.path` alone."""
    for folder in map(os.path.abspath, folders):
        if folder not in user_folders:
            user_folders.append(folder)


def _search_path() -> list[str]:
    return [*sys.path, *(folder for folder in dict.fromkeys([*user_folders, os.getcwd()]) if folder not in sys.path)]


# Config files.


def is_config_file(path: Path) -> bool:
    return str(path) in _launched.config_files or os.path.isfile(path)


def run_config_file(path: Path, *folders: str | Path) -> dict[str, Any]:
    """Runs a Python config file, which may import from `folders`, and returns its globals.

    A launched worker runs the source that the launcher sent.
    """
    if (source := _launched.config_files.get(str(path))) is None:
        source = importlib.util.decode_source(path.read_bytes())
    _configs_read[str(path)] = source
    module = sys.modules["<config>"] = types.ModuleType("<config>")  # dataclasses look their module up by name
    module.__file__ = str(path)
    search_for_modules_in(*folders)
    added = [folder for folder in dict.fromkeys(map(os.path.abspath, folders)) if folder not in sys.path]
    sys.path += added
    try:
        exec(compile(source, str(path), "exec", dont_inherit=True), vars(module))
    finally:
        for folder in added:  # the last occurrence, since the config may have inserted the folder itself
            if places := [index for index, entry in enumerate(sys.path) if entry == folder]:
                del sys.path[places[-1]]
    return vars(module)


# Finding the code that a launcher sends.


def collect_user_code(load_config: Callable[[], "Config"]) -> tuple["Config", UserCode]:
    """Loads a config, and collects its files, the user's modules that they import, and those that the config names."""
    _configs_read.clear()
    before = set(sys.modules)
    config = load_config()
    names = [*(set(sys.modules) - before), *_named_modules(config), *_try_imports(_each_path(import_paths(config)))]
    names += [name for source in _configs_read.values() for name in _imports(source, "")]
    return config, UserCode(_find_modules(names), dict(_configs_read))


def user_source_files(config: "Config") -> dict[str, str]:
    """The source of the user's modules that the config names, and of those that they import, by module name.

    Nothing is imported. In a launched worker, this is the source that the launcher sent.
    """
    return {name: module.source for name, module in _find_modules(_named_modules(config)).items()}


def required_libraries(config: "Config") -> list[str]:
    """The third-party packages that the config names, or that the user's modules import at their top level."""
    found = _search(_named_modules(config), top_level_only=True)
    packages = {name for name, module in found.items() if module is None and "." not in name}
    return sorted(packages - {"jaxlm", *sys.stdlib_module_names})


def _try_imports(paths: Sequence[tuple[str, str]]) -> list[str]:
    """Refuses an import path that does not import. Returns every module that was loaded, also through `importlib`.

    It imports in a child process on the CPU, so that the user's code cannot open an accelerator.
    """
    if not paths:
        return []
    command = [sys.executable, "-c", _CHECK, json.dumps(paths), *_search_path()]
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    child = subprocess.run(
        command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    try:
        problems, imported = json.loads(child.stdout.rpartition("\x1e")[2].partition("\n")[0])
    except (ValueError, TypeError):
        ending = f"ended Python with code {child.returncode}. {last_line(child.stderr)}"
        raise InputError(f"importing {', '.join(path for _, path in paths)} {ending}".strip()) from None
    refuse(problems)
    return list(imported)


def _check(paths: str) -> None:
    """The child process of `_try_imports`."""
    problems, before = list[str](), set(sys.modules)
    for setting, path in json.loads(paths):
        try:
            import_object(setting, path)
        except InputError as error:
            problems += error.args
    print("\x1e" + json.dumps([problems, list(set(sys.modules) - before)]))


def _named_modules(config: "Config") -> list[str]:
    """As `module.attribute` is not a module, the search for it finds just `module`."""
    return [path.partition(":")[0] for _, path in _each_path(import_paths(config))]


def _find_modules(names: Iterable[str]) -> dict[str, Module]:
    """Those of `names` that are the user's, with their parent packages and whatever else of the user's they import."""
    modules = {name: module for name, module in sorted(_search(names).items()) if module}
    parents = {name.rpartition(".")[0] for name in modules}
    # A data folder such as `wandb/` passes for an empty namespace package, and must not hide the library on a host.
    return {name: module for name, module in modules.items() if module.source != _NAMESPACE or name in parents}


def _search(names: Iterable[str], top_level_only: bool = False) -> dict[str, Module | None]:
    """Follows import statements through the user's modules. A name that is not one of those maps to None."""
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
    # A folder without an __init__.py is a namespace package. It has no origin, and libraries may hold parts of it.
    *parents, last = name.split(".")
    folders = [os.path.join(folder, *parents) for folder in _search_path()]
    if package and package.source != _NAMESPACE:
        folders = [os.path.dirname(package.path)]
    if (spec := PathFinder.find_spec(last, folders)) is None:
        return None
    found = (Path(location).absolute() for location in spec.submodule_search_locations or [spec.origin or ""])
    if not (locations := [location for location in found if _is_user_folder(location.parents[len(parents)])]):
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


# Using the code that a launcher sent.


def receive_user_code() -> None:
    """In a launched worker, uses the code that it inherited. Does nothing in any other process."""
    if descriptor := os.environ.pop(DESCRIPTOR_VARIABLE, None):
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

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in _launched.modules:
            return None
        on_disk = PathFinder.find_spec(name, path) if self.get_source(name) == _NAMESPACE else None
        # A namespace package keeps the parts that this host's libraries hold.
        return on_disk if on_disk and on_disk.origin is None else importlib.util.spec_from_loader(name, self)

    def get_filename(self, name: str) -> str:
        return _launched.modules[name].path

    def get_source(self, name: str) -> str:
        return _launched.modules[name].source

    def is_package(self, name: str) -> bool:
        return _launched.modules[name].is_package

    def get_data(self, path: str) -> bytes:
        return Path(path).read_bytes()  # for `pkgutil.get_data`
