"""This module computes digests of the user's custom modules, for `provenance.py`.

A custom module holds a class or a function that a config names as `module:name`, such as an
encoder. A run records the digests, so that a later change to that code is noticed.

The modules are not imported: their source is parsed, and their imports are followed. A digest is of
the syntax tree, so comments, docstrings and layout do not change it.
"""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import FunctionType
from typing import Any

from bst_jax.core.files import digest
from bst_jax.core.imports import find_module_spec

# A config may name these libraries' classes too, but they are not the user's code.
_LIBRARIES = {"bst_jax", "flax", "jax", "optax"}
_INSTALLATION_FOLDERS = {"site-packages", "dist-packages"}
# This holds the source of each imported module, by the id of its spec, which a reload renews. The
# spec itself is held too, so that no other object can take its id.
_imported_sources: dict[int, tuple[ModuleSpec, bytes]] = {}


def module_digests(references: list[str]) -> dict[str, str]:
    """Returns a digest for each named module, and for the user's modules that they import.

    Args:
        references: Classes and functions, each as `module:name`.

    Returns:
        The digests by module name. A reference into `__main__`, which is a script or a notebook,
        has a digest under the whole reference, which covers only the definitions that it uses.
    """
    digests = {}
    pending: list[str] = []
    named_packages = set()
    for reference in references:
        module, _, name = reference.partition(":")
        named_packages.add(module.partition(".")[0])
        if module == "__main__":
            definitions = _ScriptDefinitions()
            definitions.add(vars(sys.modules[module]).get(name.partition(".")[0]))
            digests[reference] = digest(definitions.descriptions)
            pending += definitions.modules_used
        else:
            pending.append(module)

    visited = {"", "__main__"}
    while pending:
        module = pending.pop()
        if module in visited:
            continue
        visited.add(module)

        top_package = module.partition(".")[0]
        is_named = top_package in named_packages
        if top_package in _LIBRARIES or (top_package in sys.stdlib_module_names and not is_named):
            continue
        pending.append(module.rpartition(".")[0])  # Importing a module runs its package too.

        spec = find_module_spec(module)
        if not (spec and spec.has_location):
            continue
        # An installed package is someone else's library, unless the config names it.
        is_installed = not _INSTALLATION_FOLDERS.isdisjoint(Path(str(spec.origin)).parts)
        if is_named or not is_installed:
            digests[module], imports = _digest_and_imports(module, spec)
            pending += imports
    return dict(sorted(digests.items()))


def _digest_and_imports(module: str, spec: ModuleSpec) -> tuple[str, list[str]]:
    """Returns the digest of one module, and the names that it imports."""
    source = _read_source(module, spec)
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # A compiled module is known by its bytes.
        return digest(hashlib.sha256(source).hexdigest()), []
    package = module if spec.submodule_search_locations else module.rpartition(".")[0]
    return digest(_canonical_form(tree)), list(_imported_names(tree, package))


def _read_source(module: str, spec: Any) -> bytes:
    """Returns a module's source. An imported module's source is read only once.

    A process keeps running the code that it imported, even if the file is edited meanwhile.
    """
    if module not in sys.modules:
        return spec.loader.get_data(spec.origin)
    if id(spec) not in _imported_sources:
        _imported_sources[id(spec)] = spec, spec.loader.get_data(spec.origin)
    _, source = _imported_sources[id(spec)]
    return source


def _imported_names(tree: ast.AST, package: str) -> Iterator[str]:
    """Yields the absolute names that the code imports anywhere, inside functions too.

    Not all of them are modules: `from a import b` yields "a.b", whatever `b` is. Relative imports
    start from `package`.
    """
    for node in ast.walk(tree):
        match node:
            case ast.Import(aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module, aliases, level):
                base = package.rsplit(".", level - 1)[0] if level else ""
                for alias in aliases:
                    yield ".".join(part for part in (base, module, alias.name) if part)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield package + name if name.startswith(".") else name


def _canonical_form(node: Any) -> Any:
    """Returns a syntax tree as plain lists and dicts, without its docstrings.

    Unlike `ast.dump`, this is the same on every Python, since it leaves out empty fields.
    """
    if isinstance(node, list):
        return [_canonical_form(child) for child in node if not _is_docstring(child)]
    if isinstance(node, ast.AST):
        fields = {
            name: _canonical_form(value)
            for name, value in ast.iter_fields(node)
            if value not in (None, [])
        }
        return [type(node).__name__, fields]
    return repr(node)


def _is_docstring(node: Any) -> bool:
    return type(node) is ast.Expr and type(node.value) is ast.Constant


class _ScriptDefinitions:
    """This collects all that a class or a function of a script or a notebook is made of.

    A notebook has no file to take a digest of. And the rest of a script, such as the config that it
    builds, is no part of the model.
    """

    def __init__(self) -> None:
        self.descriptions: list[Any] = []  # the constants, and the functions' syntax trees
        self.modules_used: list[str] = []
        self._visited_ids: set[int] = set()

    def add(self, value: Any) -> None:
        """Adds a value, and everything that it refers to."""
        if isinstance(value, bool | int | float | str | None):
            self.descriptions.append(repr(value))
        elif isinstance(value, dict):
            self.add(list(value.items()))
        elif isinstance(value, tuple | list):
            for element in value:
                self.add(element)
        elif inspect.ismodule(value):
            self.modules_used.append(value.__name__)
        elif getattr(value, "__module__", "") != "__main__":
            self.modules_used.append(str(getattr(value, "__module__", "")))
        elif id(value) not in self._visited_ids:
            self._visited_ids.add(id(value))
            if isinstance(value, type):
                self._add_class(value)
            elif inspect.isfunction(inspect.unwrap(value)):
                self._add_function(inspect.unwrap(value))

    def _add_class(self, cls: type) -> None:
        self.add(cls.__bases__)
        for name, member in sorted(vars(cls).items()):
            if callable(member) or not name.startswith("__"):
                self.add(member)

    def _add_function(self, function: FunctionType) -> None:
        try:
            tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
        except (OSError, SyntaxError):  # A generated method, as of a dataclass, has no source.
            return
        self.descriptions.append(_canonical_form(tree))
        self.modules_used += _imported_names(tree, "")

        used_names = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
        local_names = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
        outer_values = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
        for name in sorted(used_names - local_names):
            self.add(outer_values.get(name))
