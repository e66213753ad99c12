"""How each operator becomes statements, one module a family. Importing a module registers its lowerings."""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
