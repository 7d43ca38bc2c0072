"""Wraps numba functions that have no Python entry point, so that tests can call them."""

import numba


def build_python_wrapper(function):
    return numba.njit(lambda *arguments: function(*arguments))
