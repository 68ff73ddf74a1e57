"""Finding the user's own classes and functions, which a config names as `module:name`."""

import importlib
import importlib.util
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

from bst_jax.core.errors import UserError


def imported(reference: str, key: str, base: type | None = None) -> Any:
    """The named object. With `base`, it must be a subclass of that; otherwise a callable."""
    module, _, name = reference.partition(":")
    if not all(part.isidentifier() for part in (*module.split("."), *name.split("."))):
        raise UserError(f"{key} cannot be {reference!r}. Write it as my_package.my_module:Name.")
    try:
        found = reduce(getattr, name.split("."), importlib.import_module(module))
    except ModuleNotFoundError as error:
        raise UserError(
            f"{key} is {reference!r}, but Python finds no module {error.name!r}. Install it, add "
            "its folder to PYTHONPATH, or run the command from that folder."
        ) from None
    except AttributeError as error:
        raise UserError(f"{key} is {reference!r}, but {error}.") from None
    if not (isinstance(found, type) and issubclass(found, base) if base else callable(found)):
        kind = f"subclass of {base.__module__}.{base.__name__}" if base else "function"
        raise UserError(f"{key} is {reference!r}, which is no {kind}.")
    return found


def refuse_code_inside(folder: Path, references: list[str]) -> None:
    """A run's folder may come from anyone, so loading it must not run a file that it holds."""
    for reference in references:
        places = _places_of(reference.partition(":")[0])
        if any(Path(place).resolve().is_relative_to(folder.resolve()) for place in places):
            raise UserError(
                f"{reference} would be imported from inside the run's folder, {folder}. Loading a "
                "run never runs code from there: keep the module elsewhere, or install it."
            )


def _places_of(module: str) -> Iterator[str]:
    """The files and folders that importing a module and its parents would read. It imports none."""
    top, *inner = module.split(".")
    spec = importlib.util.find_spec(top) if top.isidentifier() and top != "__main__" else None
    if spec and spec.has_location and spec.origin:
        yield spec.origin
    folders = list(spec.submodule_search_locations or ()) if spec else []
    yield from folders
    for name in inner:
        folders = [str(Path(parent, name)) for parent in folders]
        yield from (
            path for base in folders for path in (base, f"{base}.py") if Path(path).exists()
        )
