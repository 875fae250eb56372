"""Installs the emulator as soon as torch is imported. A process that needs no torch does not import it."""

import importlib.machinery
import sys


class TorchFinder:
    def find_spec(self, name, path=None, target=None):
        if name != "torch":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name)
        import_torch = spec.loader.exec_module

        def import_and_install(module):
            import_torch(module)
            importlib.import_module("emulated_cuda").install()

        spec.loader.exec_module = import_and_install
        return spec


sys.meta_path.insert(0, TorchFinder())
