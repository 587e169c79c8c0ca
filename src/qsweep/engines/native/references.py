"""Passing a NamedTuple to kernels by its address.

numba copies a tuple, with seven numbers for each of its arrays, at every call and assignment. For
a run's hundred fields that slows both the kernels and their compiler. A `Reference` lays them out
once, a word for each number or array, and a kernel reads only those that it uses.
"""

import functools
import hashlib
import operator
import struct
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

_WORD = ir.IntType(64)
_SCALARS = {float: "d", np.float64: "d", int: "q", np.int64: "q", bool: "q", np.uint64: "Q"}
_ARRAY_FORM = operator.attrgetter("dtype", "ndim", "flags.c_contiguous")
# In NumPy's ABI, an array object's header is followed by its data's address, its number of
# dimensions and its shape's address. Asking Python for the first takes ten times as long.
_DATA = object.__basicsize__ // 8
_SHAPE = _DATA + 2


class Pointer(types.Type):
    """numba's type for a Reference."""

    def __init__(self, instance_class: Any, fields: list[Any]) -> None:
        self.instance_class, self.words = instance_class, 0
        self.classes, self.fields = [instance_class], {}
        for name, kind in zip(instance_class._fields, fields, strict=True):
            self.fields[name] = self.words, kind
            self.words += kind.words if isinstance(kind, Pointer) else getattr(kind, "count", 1)
            self.classes += getattr(kind, "classes", [])
        digest = hashlib.sha256(f"{instance_class} {fields}".encode()).hexdigest()[:12]
        super().__init__(f"{instance_class.__name__}_{digest}")


def _flatten(value: tuple[Any, ...], words: list[Any]) -> tuple[Any, ...]:
    """Append its words, and return its form: what its type depends on."""
    form: list[Any] = [type(value)]
    for field in value:
        if (kind := type(field)) is np.ndarray:
            words.append(id(field))
            form.append(_ARRAY_FORM(field))
        elif kind in _SCALARS:
            words.append(field)
            form.append(kind)
        else:
            form.append(_flatten(field, words))
    return tuple(form)


@functools.cache
def _layout(form: Any) -> tuple[Any, str]:
    """numba's type, and the format of the words."""
    if not isinstance(form, tuple):
        return numba.typeof(form()), _SCALARS[form]
    if isinstance(form[0], np.dtype):
        dtype, dimensions, in_order = form
        assert in_order, "kernels take contiguous arrays"
        return types.Array(numba.from_dtype(dtype), dimensions, "C"), "Q"
    kinds, formats = zip(*map(_layout, form[1:]), strict=True)
    return types.Tuple(kinds) if form[0] is tuple else Pointer(form[0], [*kinds]), "".join(formats)


class Reference:
    """To a NamedTuple of numbers, tuples of them, contiguous arrays and other such NamedTuples."""

    def __init__(self, value: tuple[Any, ...]) -> None:
        words: list[Any] = []
        self._numba_type_, layout = _layout(_flatten(value, words))
        self.words, self._kept = struct.pack(layout, *words), value


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@unbox(Pointer)
def _unbox(_: Pointer, reference: Any, c: Any) -> Any:
    words = c.pyapi.object_getattr_string(reference, "words")
    address = c.pyapi.bytes_as_string(words)
    c.pyapi.decref(words)
    return NativeValue(c.builder.bitcast(address, _WORD.as_pointer()))


@infer_getattr
class _Fields(AttributeTemplate):
    key = Pointer

    def generic_resolve(self, owner: Pointer, name: str) -> Any:
        return owner.fields[name][1] if name in owner.fields else None


@lower_getattr_generic(Pointer)
def _field(context: Any, builder: Any, owner: Pointer, base: Any, name: str) -> Any:
    start, kind = owner.fields[name]

    def read(address: Any, k: int, held: Any = _WORD) -> Any:
        value = builder.load(builder.gep(address, [_WORD(k)], inbounds=True), typ=held)
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    held = context.get_value_type(kind)
    if isinstance(kind, Pointer):
        return builder.gep(base, [_WORD(start)], inbounds=True)
    if isinstance(kind, types.UniTuple):
        parts = [read(base, start + k, held.element) for k in range(kind.count)]
        return cgutils.pack_array(builder, parts)
    if isinstance(kind, types.Array):
        array = read(base, start, base.type)
        data = read(array, _DATA, context.get_data_type(kind.dtype).as_pointer())
        shape = read(array, _SHAPE, base.type)
        return contiguous(context, builder, kind, data, [read(shape, k) for k in range(kind.ndim)])
    if kind == types.boolean:
        return builder.trunc(read(base, start), held)
    return read(base, start, held)


def contiguous(context: Any, builder: Any, kind: Any, data: Any, shape: list[Any]) -> Any:
    """An array at `data`. numba's `populate_array` takes five times the instructions."""
    size = _WORD(context.get_abi_sizeof(context.get_data_type(kind.dtype)))
    strides = [size]
    for length in shape[:0:-1]:
        strides.insert(0, builder.mul(strides[0], length))
    model, array = context.data_model_manager[kind], context.get_constant_null(kind)
    parts = {"data": data, "itemsize": size, "nitems": functools.reduce(builder.mul, shape)}
    parts["shape"], parts["strides"] = (cgutils.pack_array(builder, x) for x in (shape, strides))
    for name, part in parts.items():
        array = model.set(builder, array, part, name)
    return array
