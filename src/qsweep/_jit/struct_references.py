"""`Reference`, which passes a NamedTuple to compiled kernels by address and not by value.

numba copies a tuple at every call and assignment, with seven fields for each of its arrays. For
nested tuples of a hundred fields, that slows both the kernels and their compilation. A `Reference`
packs the tuple once, into a 64-bit word for each number or array, and a kernel reads only the words
that it uses. The word of an array is the address of its NumPy object.
"""

import ctypes
import functools
import hashlib
import operator
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import (
    NativeValue,
    infer_getattr,
    lower_getattr_generic,
    models,
    register_model,
    unbox,
)

from qsweep._jit.numba_internals import (
    AttributeTemplate,
    BaseContext,
    DataModelManager,
    UnboxContext,
    cgutils,
)
from qsweep._util.errors import QsweepError

_WORD = ir.IntType(64)
# The `struct` format of the word for each type of number that a kernel can take.
_SCALARS = {float: "d", np.float64: "d", int: "q", np.int64: "q", bool: "q", np.uint64: "Q"}
_ARRAY_FORM = operator.attrgetter("dtype", "ndim", "flags.c_contiguous")
# The positions, in words, of the data pointer and the shape pointer within a NumPy array object. In
# NumPy's ABI, the Python object's header is followed by the data pointer, the number of dimensions
# and the shape pointer. Asking Python for the data pointer takes ten times as long.
_DATA = object.__basicsize__ // 8
_SHAPE = _DATA + 2


def _check_offsets() -> None:
    """Raise an error unless NumPy's array objects have the memory layout that kernels assume.

    A test array is read as a kernel would read it. Its shape pointer is followed only if the other
    fields are right, so that a wrong layout does not crash the process.
    """
    probe = np.zeros((2, 3, 5))
    words = (ctypes.c_uint64 * (_SHAPE + 1)).from_address(id(probe))
    if (
        words[_DATA] != probe.ctypes.data
        or ctypes.c_int.from_buffer(words, 8 * (_SHAPE - 1)).value != probe.ndim
        or tuple((ctypes.c_int64 * probe.ndim).from_address(words[_SHAPE])) != probe.shape
    ):
        raise QsweepError(
            f"the kernels cannot read the arrays of NumPy {np.__version__} on this Python; "
            "they need a 64-bit CPython, and arrays laid out as in NumPy 2"
        )


_check_offsets()


class Pointer(types.Type):
    """numba's type for a `Reference`: a pointer to the packed words of a NamedTuple.

    `fields` maps each field's name to its offset in words and its numba type. `words` is the total
    number of words, and `classes` lists the NamedTuple's class and those nested in it.
    """

    def __init__(self, instance_class: type[NamedTuple], fields: list[types.Type]) -> None:
        self.instance_class, self.words = instance_class, 0
        self.classes, self.fields = [instance_class], {}
        for name, kind in zip(instance_class._fields, fields, strict=True):
            self.fields[name] = self.words, kind
            self.words += kind.words if isinstance(kind, Pointer) else getattr(kind, "count", 1)
            self.classes += getattr(kind, "classes", [])
        digest = hashlib.sha256(f"{instance_class} {fields}".encode()).hexdigest()[:12]
        super().__init__(f"{instance_class.__name__}_{digest}")


def _flatten(value: tuple[object, ...], words: list[object]) -> tuple[object, ...]:
    """Append each number in the nested tuple `value` to `words`, and the address of each array.

    Return the tuple's form, a hashable description that determines its numba type. The form holds
    the tuple's class, and then for each field a type, an array's properties or a nested form.
    """
    form: list[object] = [type(value)]
    for field in value:
        if (kind := type(field)) is np.ndarray:
            words.append(id(field))
            form.append(_ARRAY_FORM(field))
        elif kind in _SCALARS or not isinstance(field, tuple):
            words.append(field)
            form.append(kind)
        else:
            form.append(_flatten(field, words))
    return tuple(form)


@functools.cache
def _layout(form: Any, name: str) -> tuple[types.Type, str]:
    """Return the numba type and the `struct` format of a value whose `form` `_flatten` gave.

    Raise an error if kernels cannot take such a value. `name` is the value's path, for the message.
    """
    if not isinstance(form, tuple):
        if form not in _SCALARS:
            raise QsweepError(
                f"kernels cannot take {name}, which is a {form.__name__}; "
                "pass a number, a plain NumPy array or a NamedTuple of those"
            )
        return numba.typeof(form()), _SCALARS[form]
    if isinstance(form[0], np.dtype):
        dtype, dimensions, is_contiguous = form
        if not is_contiguous:
            raise QsweepError(
                f"kernels take C-contiguous arrays, and {name} is not one; "
                "copy it with np.ascontiguousarray"
            )
        return types.Array(numba.from_dtype(dtype), dimensions, "C"), "Q"
    owner, *parts = form
    if owner is tuple and not set(parts) <= _SCALARS.keys() - {bool}:
        raise QsweepError(
            f"kernels take plain tuples only of numbers, and {name} is not one; "
            "use a NamedTuple for other contents"
        )
    names = [f"{name}.{field}" for field in getattr(owner, "_fields", range(len(parts)))]
    kinds, formats = zip(*map(_layout, parts, names), strict=True)
    return types.Tuple(kinds) if owner is tuple else Pointer(owner, [*kinds]), "".join(formats)


def _fields_named(owner: Pointer, name: str, base: int = 0) -> Iterator[tuple[int, types.Type]]:
    """Yield the offset and the type of each field called `name`, in a tuple or those within it."""
    for field, (offset, kind) in owner.fields.items():
        if field == name:
            yield base + offset, kind
        elif isinstance(kind, Pointer):
            yield from _fields_named(kind, name, base + offset)


@functools.cache
def _places(owner: Pointer, names: tuple[str, ...], form: Any) -> list[tuple[slice, slice]]:
    """Return where the new values of the fields `names` go among the words of a reference.

    `form` is what `_flatten` gave for the tuple of those values. Each pair holds a range of the
    reference's words, and the range of the values' words that replaces it.
    """
    places, start = [], 0
    for name, part in zip(names, form[1:], strict=True):
        kind, layout = _layout(part, name)
        for offset, declared in _fields_named(owner, name):
            if declared != kind:
                raise TypeError(f"the field {name} has the type {declared}, and not {kind}")
            places.append((slice(offset, offset + len(layout)), slice(start, start + len(layout))))
        start += len(layout)
    return places


class Reference:
    """A NamedTuple, packed so that compiled kernels can take it by address.

    Its fields may be numbers, plain tuples of numbers, C-contiguous arrays and other such
    NamedTuples. Numbers are copied when the reference is made, and can be changed by `assign`.
    Arrays are shared and kept alive, so Python and the kernels see each other's writes.
    """

    def __init__(self, value: tuple[object, ...]) -> None:
        self._values: list[object] = []
        form = _flatten(value, self._values)
        self._numba_type_, self._format = _layout(form, type(value).__name__)
        self.kind = self._numba_type_.name  # a key for the type, quicker to hash than the type
        self.words = struct.pack(self._format, *self._values)
        self._keep_alive: dict[str, object] = {"": value}

    def assign(self, **fields: object) -> None:
        """Give kernels a new value for every field of each name, however deeply it is nested.

        A value must have the type of the one that it replaces. The tuple from which the reference
        was made keeps its old values, so Python must not read these fields from it.
        """
        words: list[object] = []
        form = _flatten(tuple(fields.values()), words)
        for place, source in _places(self._numba_type_, tuple(fields), form):
            self._values[place] = words[source]
        self.words = struct.pack(self._format, *self._values)
        self._keep_alive |= fields


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    """Tells numba to represent a `Pointer` in LLVM as a pointer to 64-bit words."""

    def __init__(self, manager: DataModelManager, kind: Pointer) -> None:
        super().__init__(manager, kind, _WORD.as_pointer())


@unbox(Pointer)
def _unbox(_: Pointer, reference: ir.Value, c: UnboxContext) -> NativeValue:
    """Emit the code that turns a Python `Reference` into the address of its packed words."""
    words = c.pyapi.object_getattr_string(reference, "words")
    address = c.pyapi.bytes_as_string(words)
    c.pyapi.decref(words)
    return NativeValue(c.builder.bitcast(address, _WORD.as_pointer()))


@infer_getattr
class _Fields(AttributeTemplate):
    """Tells numba the type of each field that compiled code reads from a `Pointer`."""

    key = Pointer

    def generic_resolve(self, owner: Pointer, name: str) -> types.Type | None:
        return owner.fields[name][1] if name in owner.fields else None


@lower_getattr_generic(Pointer)
def _field(
    context: BaseContext, builder: ir.IRBuilder, owner: Pointer, base: ir.Value, name: str
) -> ir.Value:
    """Emit the code that reads the field `name` from the packed words at the address `base`.

    A nested NamedTuple gives a pointer into the same words. An array is rebuilt from the data
    pointer and the shape in its NumPy object.
    """
    start, kind = owner.fields[name]

    def read(address: ir.Value, k: int, llvm_type: ir.Type = _WORD) -> ir.Value:
        value = builder.load(builder.gep(address, [_WORD(k)], inbounds=True), typ=llvm_type)
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    llvm_type = context.get_value_type(kind)
    if isinstance(kind, Pointer):
        return builder.gep(base, [_WORD(start)], inbounds=True)
    if isinstance(kind, types.UniTuple):
        parts = [read(base, start + k, llvm_type.element) for k in range(kind.count)]
        return cgutils.pack_array(builder, parts)
    if isinstance(kind, types.Array):
        array = read(base, start, base.type)
        data = read(array, _DATA, context.get_data_type(kind.dtype).as_pointer())
        shape = read(array, _SHAPE, base.type)
        return contiguous(context, builder, kind, data, [read(shape, k) for k in range(kind.ndim)])
    if kind == types.boolean:
        return builder.trunc(read(base, start), llvm_type)
    return read(base, start, llvm_type)


def contiguous(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.Array,
    data: ir.Value,
    shape: list[ir.Value],
) -> ir.Value:
    """Emit the code that builds a C-contiguous numba array of type `kind`, and return the array.

    The array has this `shape`, and views the memory at the pointer `data`. numba's own
    `populate_array` does the same in five times as many instructions.
    """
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
