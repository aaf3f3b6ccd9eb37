"""Registering with a module of torch once a program imports it, without importing it on its behalf."""

import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def import_after(trigger: str, target: str) -> None:
    """Import the module ``target`` as soon as the module ``trigger`` has been imported."""
    if sys.modules.get(trigger) is not None:
        import_module(target)
    else:
        sys.meta_path.insert(0, _Finder(trigger, target))


class _Finder:
    """Finds nothing itself, and leaves ``sys.meta_path`` when it has imported ``target``.

    If one of this library's modules imports ``trigger``, ``target`` waits until that module is complete,
    since it may depend on it.
    """

    def __init__(self, trigger: str, target: str) -> None:
        self.trigger, self.target = trigger, target
        self.executing: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != self.trigger and not name.startswith(("fused_ntm.", "fused_ntm_kernels")):
            return None
        finders: list[Any] = [*sys.meta_path]
        for finder in finders[finders.index(self) + 1 :] if self in finders else ():
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader, self)
                return spec
        return None

    def import_target_if_ready(self) -> None:
        if self.executing or sys.modules.get(self.trigger) is None:
            return
        try:
            sys.meta_path.remove(self)
        except ValueError:  # another thread came first
            return
        try:
            import_module(self.target)
        except Exception as error:  # the program's import of `trigger` must not fail because of `target`
            warnings.warn(f"{self.target} cannot be imported: {error!r}", stacklevel=1)


class _Loader:
    """Delegates to a module's own loader, and reports the module's execution to a `_Finder`."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        name = module.__name__
        module.__loader__ = module.__spec__.loader = self._loader
        self._finder.executing.add(name)
        try:
            self._loader.exec_module(module)
        finally:
            self._finder.executing.discard(name)
        self._finder.import_target_if_ready()
