"""The low-level part: matrix tiles held in vector registers, and calls into BLAS.

Tiles are written as portable LLVM vectors, which become AVX-512, AVX2, SSE2 or NEON instructions
as the CPU allows. Nothing here checks bounds. In each function the first parameter is numba's
own, and callers leave it out.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import llvmlite.binding
from llvmlite import ir
from llvmlite.ir import IRBuilder, Value
from numba import types
from numba.extending import get_cython_function_address, intrinsic, models, register_model

from qsweep._jit.compiler import cpu_features
from qsweep._jit.numba_internals import (
    BaseContext,
    DataModelManager,
    Signature,
    TypingContext,
    cgutils,
)
from qsweep._jit.struct_references import contiguous

WIDE = "+avx512f" in cpu_features().split(",")
NARROW = not WIDE  # numba drops a branch on a constant, but not on its negation
# The widest vectors, and how many of them a tile may hold while leaving room for its operands.
# A narrow vector is one AVX2 register of 16, or two NEON registers of 32.
WIDE_BYTES, WIDE_REGISTERS = (64, 24) if WIDE else (32, 12)
LANES = WIDE_BYTES // 8

# An intrinsic takes its arguments' types, and returns its signature and what emits its code.
Values: TypeAlias = Sequence[Value]
Emitter: TypeAlias = Callable[[BaseContext, IRBuilder, Signature, Values], Value | None]
Typed: TypeAlias = tuple[Signature, Emitter]

for _module, _routine in [("blas", "dgemm"), ("lapack", "dpotrf"), ("lapack", "dsyev")]:
    # Calling by symbol, not by address, keeps the compiled code cacheable.
    _address = get_cython_function_address(f"scipy.linalg.cython_{_module}", _routine)
    llvmlite.binding.add_symbol(f"qsweep_{_routine}", _address)


class Tile(types.Type):
    """rows × columns numbers. `columns` is a multiple of 4, or 1 (repeated across the lanes)."""

    def __init__(self, rows: int, columns: int, bits: int = 64) -> None:
        lanes = next(k for k in (8 * WIDE_BYTES // bits, 4, 1) if columns % k == 0)
        self.rows, self.columns, self.vectors = rows, columns, columns // lanes
        self.lanes, self.bits = lanes, bits
        self.vector = ir.VectorType(ir.DoubleType() if bits == 64 else ir.FloatType(), lanes)
        self.places = [(r, v) for r in range(rows) for v in range(self.vectors)]
        super().__init__(f"Tile({rows}, {columns}, {bits})")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, len(tile.places)))


def _repeat(builder: IRBuilder, vector: Value, like: Tile) -> Value:
    """Its first lane, in all the lanes of a tile."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), like.lanes)(None))


def _splat(builder: IRBuilder, scalar: Value, like: Tile) -> Value:
    if like.bits == 32:
        scalar = builder.fptrunc(scalar, ir.FloatType())
    first = builder.insert_element(like.vector(ir.Undefined), scalar, ir.IntType(32)(0))
    return _repeat(builder, first, like)


def _part(builder: IRBuilder, kind: Tile, value: Value, row: int, vector: int) -> Value:
    """One vector of a tile, broadcast as NumPy would."""
    return builder.extract_value(value, row % kind.rows * kind.vectors + vector % kind.vectors)


def _fused(builder: IRBuilder, tile: Tile, *operands: Value) -> Value:
    kind = ir.FunctionType(tile.vector, [tile.vector] * 3)
    name = f"llvm.fmuladd.v{tile.lanes}f{tile.bits}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _pointers(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: Values, tile: Tile
) -> list[Value]:
    """Addresses of the vectors of `tile` at args = (matrix, i, j, ...)."""
    model = context.data_model_manager[signature.args[0]]
    data, strides = (model.get(builder, args[0], name) for name in ("data", "strides"))
    down, across = cgutils.unpack_tuple(builder, strides)
    if tile.columns > 1:
        across = across.type(tile.bits // 8)
    i, j = (context.cast(builder, args[k], signature.args[k], types.intp) for k in (1, 2))

    def past(address: Value, offset: Value) -> Value:
        return builder.gep(address, [offset], inbounds=True, source_etype=ir.IntType(8))

    corner = past(past(data, builder.mul(i, down)), builder.mul(j, across))
    rows = [past(corner, builder.mul(down, i.type(r))) for r in range(tile.rows)]
    return [past(rows[r], j.type(v * tile.lanes * tile.bits // 8)) for r, v in tile.places]


@intrinsic
def as_matrix(
    _: TypingContext, array: types.Array, rows: types.Integer, columns: types.Integer
) -> Typed:
    """A contiguous array's first entries, as a matrix. numba's `reshape` costs a call into C."""
    if array.layout != "C":
        raise TypeError(f"as_matrix takes a contiguous array, not {array}")
    kind = array.copy(ndim=2)

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        data = context.data_model_manager[array].get(builder, args[0], "data")
        return contiguous(context, builder, kind, data, list(args[1:]))

    return kind(array, types.intp, types.intp), generate


@intrinsic
def strided(_: TypingContext, array: types.Array) -> Typed:
    """The same array, with a type that says nothing of its layout."""
    return array.copy(layout="A")(array), lambda *arguments: arguments[-1][0]


@intrinsic(prefer_literal=True)
def zeros(_: TypingContext, rows: types.IntegerLiteral, columns: types.IntegerLiteral) -> Typed:
    """A tile of zeros; its shape is a compile-time constant."""
    tile = Tile(rows.literal_value, columns.literal_value)
    return tile(rows, columns), lambda context, *_: context.get_value_type(tile)(None)


def _loader(tile: Tile) -> Emitter:
    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        parts = [
            builder.load(at, typ=tile.vector, align=tile.bits // 8)
            for at in _pointers(context, builder, signature, args, tile)
        ]
        return cgutils.pack_array(builder, parts)

    return generate


@intrinsic(prefer_literal=True)
def load(
    _: TypingContext,
    matrix: types.Array,
    i: types.Integer,
    j: types.Integer,
    rows: types.IntegerLiteral,
    columns: types.IntegerLiteral,
) -> Typed:
    """matrix[i : i + rows, j : j + columns]. Rows must be contiguous unless `columns` is 1."""
    tile = Tile(rows.literal_value, columns.literal_value)
    return tile(matrix, i, j, rows, columns), _loader(tile)


@intrinsic(prefer_literal=True)
def load_wide(
    _: TypingContext,
    matrix: types.Array,
    i: types.Integer,
    j: types.Integer,
    rows: types.IntegerLiteral,
    vectors: types.IntegerLiteral,
) -> Typed:
    """As `load`, in either precision, with a width in the widest vectors; 0 is one column."""
    bits = matrix.dtype.bitwidth
    lanes = 8 * WIDE_BYTES // bits
    tile = Tile(rows.literal_value, max(vectors.literal_value * lanes, 1), bits)
    return tile(matrix, i, j, rows, vectors), _loader(tile)


@intrinsic
def store(
    _: TypingContext, matrix: types.Array, i: types.Integer, j: types.Integer, tile: Tile
) -> Typed:
    """Write `tile` into `matrix` with its corner at (i, j)."""

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> None:
        for k, at in enumerate(_pointers(context, builder, signature, args, tile)):
            part = builder.extract_value(args[3], k)
            builder.store(part, builder.bitcast(at, tile.vector.as_pointer()), align=tile.bits // 8)

    return types.none(matrix, i, j, tile), generate


@intrinsic
def muladd(
    _: TypingContext, x: Tile | types.Float, y: Tile | types.Float, z: Tile | types.Float
) -> Typed:
    """x·y + z elementwise, over tiles and floats, with broadcasting.

    Floats and columns are rounded to the precision of the other tiles.
    """
    tiles = [kind for kind in (x, y, z) if isinstance(kind, Tile)]
    rows, columns = max(t.rows for t in tiles), max(t.columns for t in tiles)
    tile = Tile(rows, columns, min(t.bits for t in tiles))

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        def spread(kind: types.Type, value: Value) -> list[Value]:
            """A vector for each of the result's places."""
            if not isinstance(kind, Tile):
                return [_splat(builder, value, tile)] * len(tile.places)
            own = {place: _part(builder, kind, value, *place) for place in kind.places}
            if kind.columns == 1:
                single = ir.VectorType(tile.vector.element, 1)
                own = {at: _repeat(builder, builder.fptrunc(own[at], single), tile) for at in own}
            return [own[r % kind.rows, v % kind.vectors] for r, v in tile.places]

        operands = zip(*map(spread, signature.args, args), strict=True)
        parts = [_fused(builder, tile, *three) for three in operands]
        return cgutils.pack_array(builder, parts)

    return tile(x, y, z), generate


@intrinsic
def subtract_squares(_: TypingContext, row: Tile, tile: Tile) -> Typed:
    """row − (tile²).sum(axis=0)."""

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        sums = [_part(builder, row, args[0], 0, v) for v in range(row.vectors)]
        for r, v in tile.places:
            part = _part(builder, tile, args[1], r, v)
            sums[v] = _fused(builder, tile, builder.fneg(part), part, sums[v])
        return cgutils.pack_array(builder, sums)

    return row(row, tile), generate


@intrinsic
def numbers(_: TypingContext, column: Tile) -> Typed:
    """A tile of one column, as a tuple."""

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        parts = [_part(builder, column, args[0], *at) for at in column.places]
        first = ir.IntType(32)(0)
        return cgutils.pack_array(builder, [builder.extract_element(x, first) for x in parts])

    return types.UniTuple(types.float64, column.rows)(column), generate


@intrinsic
def row_sums(_: TypingContext, tile: Tile) -> Typed:
    """The column of each row's sum, in double precision, for a tile that is one vector wide."""

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        number = tile.vector.element
        kind = ir.FunctionType(number, [number, tile.vector])
        name = f"llvm.vector.reduce.fadd.v{tile.lanes}f{tile.bits}"
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        parts = [[number(-0.0), _part(builder, tile, args[0], *at)] for at in tile.places]
        sums = [builder.call(reduce, operands, fastmath=("reassoc",)) for operands in parts]
        sums = [builder.fpext(value, ir.DoubleType()) for value in sums]
        return cgutils.pack_array(builder, [_splat(builder, value, column) for value in sums])

    column = Tile(tile.rows, 1)
    return column(tile), generate


@intrinsic
def over_root(_: TypingContext, x: Tile, y: Tile, floor: types.Float) -> Typed:
    """x/(√y + floor), to rounding, for tiles x and y ≥ 0.

    Roots and quotients queue for one slow unit, so the root is left to Newton's method for 1/√y.
    Halving the exponent in y's bits starts it within 4%.
    """

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        whole, least = ir.VectorType(ir.IntType(64), x.lanes), _splat(builder, args[2], x)

        def quotient(top: Value, square: Value) -> Value:
            halved = builder.lshr(builder.bitcast(square, whole), whole(1))
            guess = builder.bitcast(builder.sub(whole(0x5FE6EB50C7B537A9), halved), x.vector)
            root, half = builder.fmul(square, guess), builder.fmul(guess, x.vector(0.5))
            for _ in range(4):
                miss = _fused(builder, x, builder.fneg(root), half, x.vector(0.5))
                root, half = (_fused(builder, x, value, miss, value) for value in (root, half))
            return builder.fdiv(top, builder.fadd(root, least))

        pairs = [[_part(builder, x, value, *at) for value in args[:2]] for at in x.places]
        return cgutils.pack_array(builder, [quotient(*pair) for pair in pairs])

    return x(x, y, types.float64), generate


@intrinsic(prefer_literal=True)
def fortran(_: TypingContext, routine: types.StringLiteral, arguments: types.BaseTuple) -> Typed:
    """Call a BLAS or LAPACK routine; return its last argument, which is LAPACK's `info`."""

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        pointers = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, args[1]), strict=True):
            if isinstance(kind, types.Array):
                pointers.append(context.make_array(kind)(context, builder, value).data)
            else:  # a letter travels in the low byte of an int
                wanted = types.int32 if isinstance(kind, types.Integer) else types.float64
                scalar = context.cast(builder, value, kind, wanted)
                pointers.append(cgutils.alloca_once_value(builder, scalar))
        declared = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        name = f"qsweep_{routine.literal_value}"
        builder.call(cgutils.get_or_insert_function(builder.module, declared, name), pointers)
        return builder.load(pointers[-1])

    return types.int32(routine, arguments), generate
