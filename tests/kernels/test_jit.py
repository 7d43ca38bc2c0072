"""Each use of numba's private API still has its effect. Run these when upgrading numba."""

import os
import re
import subprocess
import sys
from typing import NamedTuple

import numba
import numpy as np
import pytest
from numba.core.codegen import JITCodeLibrary

from calibrant.kernels import jit
from calibrant.kernels.reference import pass_by_reference


class Arrays(NamedTuple):
    counts: np.ndarray
    values: np.ndarray


@jit.inline
def get_value(arrays):
    return arrays.values[1, 0]


@jit.noinline
def add_values(arrays):
    arrays.counts[0] += 1
    return get_value(arrays) + arrays.values[1, 1]


@pytest.fixture(scope="module")
def caller():
    """An uncached kernel, since numba cannot inspect cached code."""
    function = jit._compile_function(lambda arrays: add_values(pass_by_reference(arrays)))
    function(Arrays(np.zeros(1, np.int64), np.zeros((2, 2))))
    return function


def get_llvm_ir(function):
    (llvm_ir,) = function.inspect_llvm().values()
    return llvm_ir


def test_reference_reads_and_writes_original_arrays(caller):
    arrays = Arrays(np.zeros(1, np.int64), np.arange(4.0).reshape(2, 2))
    assert (caller(arrays), arrays.counts[0]) == (5, 1)


def test_reference_is_passed_as_one_pointer(caller):
    (parameters,) = re.findall(r"^define .*add_values[^(]*\((.*)\)", get_llvm_ir(add_values), re.M)
    assert re.findall(r"%arg\.[\w.]+", parameters) == ["%arg.arrays"]


def test_reference_counting_is_disabled():
    def select_array(first, second):
        return (first if first[0] else second)[0]

    default, compiled = numba.njit(select_array), jit._compile_function(select_array)
    for function in (default, compiled):
        function(np.zeros(1), np.zeros(1))
    assert "@NRT_decref" in get_llvm_ir(default)
    assert "@NRT_decref" not in get_llvm_ir(compiled)
    with pytest.raises(Exception, match="NRT"):
        jit._compile_function(lambda: np.zeros(1)[0])()


@pytest.mark.parametrize("decorator", [jit.inline, jit.noinline])
def test_subroutine_is_not_optimised_or_assembled_separately(decorator):
    subroutine = decorator(lambda x: sum(range(x)))
    subroutine.compile((numba.int64,))
    (result,) = subroutine.overloads.values()
    assert " = alloca " in get_llvm_ir(subroutine)  # optimisation would remove these
    assert not result.library.get_pointer_to_function(result.fndesc.llvm_func_name)


def test_subroutine_is_compiled_once_for_all_constants_and_integer_widths():
    double = jit.noinline(lambda x: 2 * x)
    function = jit._compile_function(lambda x: double(1) + double(2) + double(x))
    assert function(np.int32(3)) == 12
    assert double.signatures == [(numba.int64,)]


def test_overridden_library_methods_exist():
    overrides = [name for name in vars(jit._UnoptimisedLibrary) if not name.startswith("__")]
    assert all(hasattr(JITCodeLibrary, name) for name in overrides)


def test_only_noinline_subroutines_remain_as_calls(caller):
    callees = " ".join(re.findall(r"call [^@\n]*@(\w+)\(", get_llvm_ir(caller)))
    assert "add_values" in callees
    assert "get_value" not in callees


def test_cache_is_reused_until_imported_subroutine_or_constant_changes(tmp_path):
    (tmp_path / "example_kernel.py").write_text(
        "from calibrant.example_constant import OFFSET\n"
        "from calibrant.example_subroutine import scale\n"
        "from calibrant.kernels.jit import kernel\n"
        "compute = kernel(lambda x: scale(x) + OFFSET)\n"
    )
    script = (
        f"import calibrant; calibrant.__path__.append({str(tmp_path)!r})\n"
        "from calibrant.example_kernel import compute\n"
        "print(compute(1), compute.stats.cache_hits.total())"
    )

    def run_kernel(factor, offset):
        """Return the result, and the number of cache hits, in a new process."""
        (tmp_path / "example_constant.py").write_text(f"OFFSET = {offset}\n")
        (tmp_path / "example_subroutine.py").write_text(
            f"from calibrant.kernels.jit import inline\nscale = inline(lambda x: {factor} * x)\n"
        )
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        output = subprocess.check_output([sys.executable, "-B", "-c", script], env=environment)
        return tuple(map(int, output.split()))

    assert run_kernel(factor=2, offset=10) == (12, 0)
    assert run_kernel(factor=2, offset=10) == (12, 1)
    assert run_kernel(factor=3, offset=10) == (13, 0)
    assert run_kernel(factor=3, offset=20) == (23, 0)
