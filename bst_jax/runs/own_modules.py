"""Digests of the user's own modules. They import nothing, and ignore comments and layout."""

import ast
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

from bst_jax.core.files import digest
from bst_jax.core.imports import spec_of

_LIBRARIES = {"bst_jax", "flax", "jax", "optax"}  # A config may name their classes too.
_INSTALLED = {"site-packages", "dist-packages"}
# By the id of the spec, which a reload renews. The spec is kept so that its id stays taken.
_imported_sources: dict[int, tuple[ModuleSpec, bytes]] = {}


def module_digests(references: list[str]) -> dict[str, str]:
    """Of the modules that these `module:name` lie in, and of the user's that those import."""
    digests, pending = {}, list[str]()
    for reference in references:
        module, _, name = reference.partition(":")
        if module == "__main__":
            defined = vars(sys.modules[module]).get(name.partition(".")[0])
            digests[reference] = digest([*_definitions(defined, pending, set())])
        else:
            pending.append(module)
    named = {reference.partition(":")[0].partition(".")[0] for reference in references}
    seen = {"", "__main__"}
    while pending:
        if (module := pending.pop()) in seen:
            continue
        seen.add(module)
        package, top = module.rpartition(".")[0], module.partition(".")[0]
        if top in _LIBRARIES or top in sys.stdlib_module_names - named:
            continue
        pending.append(package)
        spec = spec_of(module)
        if not (spec and spec.has_location):
            continue
        if top in named or _INSTALLED.isdisjoint(Path(str(spec.origin)).parts):
            source = _source_of(module, spec)
            try:
                tree = ast.parse(source)
            except (SyntaxError, ValueError):  # A compiled module is known by its bytes.
                digests[module] = digest(hashlib.sha256(source).hexdigest())
            else:
                digests[module] = digest(_meaning(tree))
                pending += _imports(tree, module if spec.submodule_search_locations else package)
    return dict(sorted(digests.items()))


def _source_of(module: str, spec: Any) -> bytes:
    """A process keeps running the code that it imported, even if the file is edited meanwhile."""
    if module not in sys.modules:
        return spec.loader.get_data(spec.origin)
    if id(spec) not in _imported_sources:
        _imported_sources[id(spec)] = spec, spec.loader.get_data(spec.origin)
    return _imported_sources[id(spec)][1]


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Names that may be modules, from anywhere in the code."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                base = package.rsplit(".", level - 1)[0] if level else ""
                yield from (".".join(filter(None, (base, module, alias.name))) for alias in names)
            case ast.Call(function, [ast.Constant(str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield package + name if name.startswith(".") else name


def _meaning(node: Any) -> Any:
    """The tree without its docstrings. Unlike `ast.dump`, it is the same on every Python."""
    if isinstance(node, list):
        docstrings = [x for x in node if type(x) is ast.Expr and type(x.value) is ast.Constant]
        return [_meaning(child) for child in node if child not in docstrings]
    if isinstance(node, ast.AST):
        fields = {name: _meaning(x) for name, x in ast.iter_fields(node) if x not in (None, [])}
        return [type(node).__name__, fields]
    return repr(node)


def _definitions(value: Any, modules: list[str], seen: set[int]) -> Iterator[Any]:
    """What a class or function of `__main__` is made of. It adds the modules that this uses.

    A notebook has no file, and the rest of a script, such as its config, is no part of the model.
    """
    if isinstance(value, bool | int | float | str | None):
        yield repr(value)
    elif isinstance(value, tuple | list | dict):
        for part in value.items() if isinstance(value, dict) else value:
            yield from _definitions(part, modules, seen)
    elif inspect.ismodule(value):
        modules.append(value.__name__)
    elif (home := getattr(value, "__module__", "")) != "__main__":
        modules.append(str(home))
    elif id(value) not in seen:
        seen.add(id(value))
        parts: list = []
        if isinstance(value, type):
            members = sorted(vars(value).items())
            parts = [*value.__bases__, *(x for k, x in members if callable(x) or k[:2] != "__")]
        elif inspect.isfunction(function := inspect.unwrap(value)):
            with suppress(OSError, SyntaxError):  # Generated methods have no source.
                tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
                yield _meaning(tree)
                modules += _imports(tree, "")
                used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
                own = {*function.__code__.co_varnames, *function.__code__.co_cellvars}
                visible = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
                parts = [visible.get(name) for name in sorted(used - own)]
        yield from _definitions(parts, modules, seen)
