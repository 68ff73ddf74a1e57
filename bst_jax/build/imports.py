"""Finding the user's own classes and functions, which a config names as `module:name`."""

import importlib
import importlib.util
from functools import reduce
from pathlib import Path
from typing import Any

from bst_jax.errors import UserError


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
        package = reference.partition(":")[0].partition(".")[0]
        # For a top-level name, `find_spec` looks without importing.
        known = package.isidentifier() and package != "__main__"
        spec = importlib.util.find_spec(package) if known else None
        located = [spec.origin] if spec and spec.has_location else []
        places = [*located, *((spec and spec.submodule_search_locations) or ())]
        if any(
            place and Path(place).resolve().is_relative_to(folder.resolve()) for place in places
        ):
            raise UserError(
                f"{reference} would be imported from inside the run's folder, {folder}. Loading a "
                "run never runs code from there: keep the module elsewhere, or install it."
            )
