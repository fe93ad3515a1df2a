"""Keeping public names importable from the modules that defined them in an earlier release."""

import importlib
import sys
from importlib.util import find_spec
from types import ModuleType


def keep_importable(package: str, modules: str) -> None:
    """Let each of these former `modules` of a package offer the package's public names."""
    parent = sys.modules[package]
    for name in modules.split():
        path = f"{package}.{name}"
        is_now_a_folder = path not in sys.modules and find_spec(path)
        module = importlib.import_module(path) if is_now_a_folder else ModuleType(path)
        vars(module)["__getattr__"] = parent.__getattr__
        setattr(parent, name, sys.modules.setdefault(path, module))
