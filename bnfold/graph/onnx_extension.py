"""Loads onnx's compiled module without the rest of onnx.

Shape inference takes milliseconds. `import onnx` takes a hundred times as long, nearly all of it for ml_dtypes.
"""

import sys
from importlib import import_module, machinery, util
from threading import Lock
from types import ModuleType

_NAME = "onnx.onnx_cpp2py_export"
_LOADING = Lock()


class _Importer:
    """An import hook that makes a later `import onnx` reuse the compiled module that is already loaded.

    A process can initialize the module only once. An entry in `sys.modules` is not enough, because the module would
    then not be set as an attribute of `onnx`.
    """

    def __init__(self, module: ModuleType) -> None:
        self.module = module

    def find_spec(self, name: str, *_: object) -> machinery.ModuleSpec | None:
        return machinery.ModuleSpec(name, self) if name == _NAME else None  # type: ignore[arg-type]

    def create_module(self, _: machinery.ModuleSpec) -> ModuleType:
        return self.module

    def exec_module(self, _: ModuleType) -> None:
        pass


def onnx_extension() -> ModuleType:
    """Return onnx's compiled module, which has shape inference and the checker."""
    with _LOADING:
        for importer in sys.meta_path:
            if isinstance(importer, _Importer):
                return importer.module
        package = None if "onnx" in sys.modules else util.find_spec("onnx")
        spec = package and machinery.PathFinder.find_spec(_NAME, package.submodule_search_locations)
        if not (spec and isinstance(spec.loader, machinery.ExtensionFileLoader)):
            return import_module(_NAME)
        module = util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules.pop(_NAME, None)  # where an older onnx's module puts itself
        sys.meta_path.insert(0, _Importer(module))
        return module
