"""Every kind of finding. Each module here defines one as KIND, with its limits, causes and remedies."""

import importlib
import pkgutil

from allocscope.findings.kind import Kind

_MODULES = (importlib.import_module(f"{__name__}.{each.name}") for each in pkgutil.iter_modules(__path__))
KINDS: dict[str, Kind] = {module.KIND.name: module.KIND for module in _MODULES}
