"""A numba extension that passes a named tuple of arrays between subroutines as one pointer.

numba otherwise passes each array by value, as seven or more machine words, on every call. Fields
are loaded without incrementing their reference counts, so only code that is compiled by `jit.py`,
which disables reference counting, may use this.
"""

from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model


class _Reference(types.Type):  # type: ignore[misc]
    """The numba type of a pointer to a named tuple of type `dtype`."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Reference({dtype.instance_class.__name__}, {dtype})")

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        """Only the class name, to keep the symbols of subroutines short."""
        return self.dtype.instance_class.__name__, ()


register_model(_Reference)(models.PointerModel)


@infer_getattr
class _ReferenceAttributeTemplate(AttributeTemplate):  # type: ignore[misc]
    key = _Reference

    def generic_resolve(self, reference: _Reference, name: str) -> Any:
        return reference.dtype[reference.dtype.fields.index(name)]


@lower_getattr_generic(_Reference)  # type: ignore[untyped-decorator]
def _load_field(context: Any, builder: Any, reference: _Reference, pointer: Any, name: str) -> Any:
    return builder.load(
        cgutils.gep_inbounds(builder, pointer, 0, reference.dtype.fields.index(name))
    )


@intrinsic  # type: ignore[untyped-decorator]
def pass_by_reference(typing_context: Any, arrays: Any) -> Any:
    """Return a pointer to a stack copy of `arrays`, which is valid until the caller returns."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return cgutils.alloca_once_value(builder, arguments[0])

    return _Reference(arrays)(arrays), generate_code
