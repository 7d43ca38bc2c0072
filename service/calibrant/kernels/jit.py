"""numba decorators. Python calls a `kernel`, which calls `inline` and `noinline` subroutines.

None of them can allocate, so the Python caller passes in every array. That allows compiling without
reference counting, which is slow in short loops. Division follows numpy and never raises. numba
cannot type `:=` in a condition.

This module and `reference.py` use private parts of numba. `tests/kernels/test_jit.py` checks each.
"""

import hashlib
import os
import sys
from collections.abc import Callable
from copy import copy
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from platformdirs import user_cache_path

_CACHE_DIRECTORY = Path(os.environ.get("NUMBA_CACHE_DIR") or user_cache_path("calibrant"))


def kernel[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a function that Python can call. It releases the GIL, and is cached on disk.

    Each new argument type compiles another copy, so pass writable, contiguous arrays of one dtype.
    """
    original_directory = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = str(_CACHE_DIRECTORY / _compute_fingerprint(function.__module__))
    try:
        return _compile_function(function, cache=True, nogil=True, forceinline=True)
    finally:
        numba.config.CACHE_DIR = original_directory


def inline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a subroutine that is always inlined. Only compiled code may call it."""
    return _compile_function(function, forceinline=True, **_SUBROUTINE_OPTIONS)


def noinline[Function: Callable[..., Any]](function: Function) -> Function:
    """Compile a large subroutine that is never inlined. Only compiled code may call it."""
    return _compile_function(function, forceinline=False, **_SUBROUTINE_OPTIONS)


def _compile_function[Function: Callable[..., Any]](function: Function, **options: Any) -> Function:
    decorator = numba.njit(error_model="numpy", no_cfunc_wrapper=True, _nrt=False, **options)
    compiled = decorator(function)
    # A compiled caller would otherwise compile another copy for each constant and integer width.
    get_template = compiled.get_call_template
    compiled.get_call_template = lambda args, kwargs: get_template(
        tuple(map(_widen_type, args)), kwargs
    )
    return cast(Function, compiled)


def _widen_type(argument_type: Any) -> Any:
    """Return `argument_type` without its literal value, and as int64 if a narrower integer."""
    argument_type = numba.types.unliteral(argument_type)
    is_narrow = isinstance(argument_type, numba.types.Integer) and argument_type.bitwidth < 64
    return numba.int64 if is_narrow else argument_type


class _SubroutineCompiler(Compiler):  # type: ignore[misc]
    """Leaves a function as unoptimised LLVM IR, to be optimised in the kernel that links it.

    By default numba optimises and assembles each function, and again at each level of its callers.
    """

    def compile_extra(self, function: Any) -> Any:
        codegen = copy(self.state.targetctx.codegen())
        codegen.set_env = lambda name, env: None  # it would write to machine code; there is none
        self.state.library = _UnoptimisedLibrary(codegen, function.__qualname__)
        return super().compile_extra(function)


class _UnoptimisedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Overrides the steps in which numba optimises IR and generates machine code."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration and b"alwaysinline" not in b"".join(function.attributes):
                function.add_function_attribute("noinline")

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


_SUBROUTINE_OPTIONS = {"no_cpython_wrapper": True, "pipeline_class": _SubroutineCompiler}


@cache
def _compute_fingerprint(module_name: str) -> str:
    """Hash a module's source, its numeric constants and, recursively, its compiled dependencies.

    The result names the module's cache directory. numba invalidates its cache only when a kernel's
    own file changes, so it would keep stale subroutines and constants from other files.
    """
    module = sys.modules[module_name]
    digest = hashlib.sha256(Path(str(module.__file__)).read_bytes())
    dependencies = {__name__}
    for value in vars(module).values():
        if isinstance(value, ModuleType):
            dependencies.add(value.__name__)
        elif numba.extending.is_jitted(value):
            dependencies.add(value.__module__)
        elif isinstance(value, int | float):
            digest.update(repr(value).encode())
    for dependency in sorted(dependencies - {module_name}):
        if dependency.startswith("calibrant."):
            digest.update(_compute_fingerprint(dependency).encode())
    return digest.hexdigest()[:16]
