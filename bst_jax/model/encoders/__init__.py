"""Each file here is a value of `model.name`.

Its `Encoder(spec)` maps (tokens_BTD, mask_BT, train) to one vector an example.
"""

import importlib
import pkgutil
from typing import Any


def encoder_names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__)]


def encoder_class(name: str) -> Any:
    return importlib.import_module(f"{__name__}.{name}").Encoder
