"""This module imports user-defined classes and functions, and puts off slow imports.

A config names the user's code by a reference of the form `my_package.my_module:Name`.
"""

import gc
import importlib
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any, ClassVar

from bst_jax.core.errors import UserError


def import_reference(reference: str, key: str, base: type | None = None) -> Any:
    """Imports and returns the object that a reference names.

    Args:
        reference: It has the form `module:Name`. Both sides may hold dots.
        key: The config key that holds the reference, for an error's message.
        base: If it is given, the object must be a subclass of it. Otherwise it must be callable.
    """
    module_name, _, object_name = reference.partition(":")
    attributes = object_name.split(".")
    if not all(part.isidentifier() for part in (*module_name.split("."), *attributes)):
        raise UserError(f"{key} cannot be {reference!r}. Write it as my_package.my_module:Name.")
    try:
        value: Any = importlib.import_module(module_name)
        for attribute in attributes:
            value = getattr(value, attribute)
    except ModuleNotFoundError as error:
        raise UserError(
            f"{key} is {reference!r}, but Python finds no module {error.name!r}. Install it, add "
            "its folder to PYTHONPATH, or run the command from that folder."
        ) from None
    except AttributeError as error:
        raise UserError(f"{key} is {reference!r}, but {error}.") from None

    if base is None:
        if not callable(value):
            raise UserError(f"{key} is {reference!r}, which is not a function.")
    elif not (isinstance(value, type) and issubclass(value, base)):
        raise UserError(
            f"{key} is {reference!r}, which is not a subclass of {base.__module__}.{base.__name__}."
        )
    return value


def refuse_code_inside(folder: Path, references: list[str]) -> None:
    """Raises a `UserError` if any of these references would be imported from inside the folder.

    A run's folder may come from anyone, so loading it must not run a file that it holds.
    """
    for reference in references:
        module_name = reference.partition(":")[0]
        for path in _paths_read_by_import(module_name):
            if Path(path).resolve().is_relative_to(folder.resolve()):
                raise UserError(
                    f"{reference} would be imported from inside the run's folder, {folder}. "
                    "Loading a run never runs code from there: keep the module elsewhere, or "
                    "install it."
                )


def _paths_read_by_import(module: str) -> Iterator[str]:
    """Yields the files and folders that importing a module and its parent packages would read."""
    while module not in ("", "__main__"):
        spec = find_module_spec(module)
        if spec:
            if spec.has_location:
                yield str(spec.origin)
            yield from spec.submodule_search_locations or ()
        module = module.rpartition(".")[0]


def find_module_spec(module: str) -> ModuleSpec | None:
    """Returns where a module would be imported from, without running it or its parent packages."""
    if module in sys.modules:
        return getattr(sys.modules[module], "__spec__", None)
    package, _, name = module.rpartition(".")
    if not package:
        return importlib.util.find_spec(name) if name else None
    # For a dotted name, `find_spec` would run the package. So its folders are searched directly.
    package_spec = find_module_spec(package)
    folders = package_spec.submodule_search_locations if package_spec else None
    return PathFinder.find_spec(name, list(folders or ()))


class LazyModule:
    """A `LazyModule` stands for a library's module, and imports it when it is first used.

    A process that only ranks then never waits for the libraries that draw or log. Unlike
    `importlib.util.LazyLoader`, it leaves the parent packages alone too, and threads may share it.
    """

    _names: ClassVar[list[str]] = []

    def __init__(self, name: str) -> None:
        self._name = name
        self._names.append(name)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(importlib.import_module(self._name), attribute)

    @classmethod
    def import_all(cls) -> None:
        """Imports all the lazy modules. Training needs them, and calls this while it waits."""
        for name in cls._names:
            importlib.import_module(name)


@contextmanager
def without_garbage_collection() -> Iterator[None]:
    """Turns off the garbage collector in this block.

    That speeds up large imports, whose many objects the collector would visit again and again.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if not gc.get_freeze_count():
            # This makes the new objects old ones, or the next collection would visit them all.
            gc.freeze()
            gc.unfreeze()
        if was_enabled:
            gc.enable()
