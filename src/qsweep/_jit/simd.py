"""numba intrinsics for matrix tiles in vector registers, for array views, and for BLAS calls.

A tile is a small matrix whose shape is a compile-time constant. It is stored as portable LLVM
vectors, which become AVX-512, AVX2, SSE2 or NEON instructions as the CPU allows.

The intrinsics can be called only from compiled code, and none checks bounds. The first parameter of
each is numba's typing context, which callers leave out. An intrinsic's docstring says what a call
of it does in compiled code.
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

WIDE = "+avx512f" in cpu_features().split(",")  # whether vectors have 512 bits, and not 256
NARROW = not WIDE  # a name of its own, since numba prunes `if NARROW` but not `if not WIDE`
# The size of the widest vector in bytes, and how many such vectors a tile may hold while leaving
# registers for its operands. AVX-512 has 32 registers. A 256-bit vector takes one of the 16
# registers of AVX2, or two of the 32 registers of NEON.
WIDE_BYTES, WIDE_REGISTERS = (64, 24) if WIDE else (32, 12)
LANES = WIDE_BYTES // 8  # the number of float64 values in the widest vector

# An intrinsic takes its arguments' types, and returns its signature and a function that emits its
# LLVM code.
Values: TypeAlias = Sequence[Value]
Emitter: TypeAlias = Callable[[BaseContext, IRBuilder, Signature, Values], Value | None]
Typed: TypeAlias = tuple[Signature, Emitter]

for _module, _routine in [("blas", "dgemm"), ("lapack", "dpotrf"), ("lapack", "dsyev")]:
    # Kernels call these routines by symbol, because code that held their addresses could not be
    # cached.
    _address = get_cython_function_address(f"scipy.linalg.cython_{_module}", _routine)
    llvmlite.binding.add_symbol(f"qsweep_{_routine}", _address)


class Tile(types.Type):
    """numba's type for a rows × columns matrix of floats that is held in vector registers.

    `columns` is a multiple of 4, or 1 for a column that operations broadcast across the lanes.
    `bits` is the precision, 64 or 32. Each row consists of `vectors` vectors of `lanes` numbers,
    and `places` lists the (row, vector) index of every vector in storage order.
    """

    def __init__(self, rows: int, columns: int, bits: int = 64) -> None:
        lanes = next(k for k in (8 * WIDE_BYTES // bits, 4, 1) if columns % k == 0)
        self.rows, self.columns, self.vectors = rows, columns, columns // lanes
        self.lanes, self.bits = lanes, bits
        self.vector = ir.VectorType(ir.DoubleType() if bits == 64 else ir.FloatType(), lanes)
        self.places = [(r, v) for r in range(rows) for v in range(self.vectors)]
        super().__init__(f"Tile({rows}, {columns}, {bits})")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    """Tells numba to represent a `Tile` in LLVM as an array of vectors."""

    def __init__(self, manager: DataModelManager, tile: Tile) -> None:
        super().__init__(manager, tile, ir.ArrayType(tile.vector, len(tile.places)))


def _broadcast_first_lane(builder: IRBuilder, vector: Value, like: Tile) -> Value:
    """Emit a vector that repeats the first lane of `vector`, with as many lanes as `like` has."""
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), like.lanes)(None))


def _splat(builder: IRBuilder, scalar: Value, like: Tile) -> Value:
    """Emit a vector with the float64 `scalar` in every lane, of the type of the tile `like`."""
    if like.bits == 32:
        scalar = builder.fptrunc(scalar, ir.FloatType())
    first = builder.insert_element(like.vector(ir.Undefined), scalar, ir.IntType(32)(0))
    return _broadcast_first_lane(builder, first, like)


def _vector_at(builder: IRBuilder, kind: Tile, value: Value, row: int, vector: int) -> Value:
    """Emit the vector at the index (row, vector) of the tile `value`, whose type is `kind`.

    A tile with one row, or with one vector in each row, is broadcast as in NumPy.
    """
    return builder.extract_value(value, row % kind.rows * kind.vectors + vector % kind.vectors)


def _multiply_add(builder: IRBuilder, tile: Tile, *operands: Value) -> Value:
    """Emit the fused multiply-add x·y + z of three `operands`, which are vectors of this `tile`."""
    kind = ir.FunctionType(tile.vector, [tile.vector] * 3)
    name = f"llvm.fmuladd.v{tile.lanes}f{tile.bits}"
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _pointers(
    context: BaseContext, builder: IRBuilder, signature: Signature, args: Values, tile: Tile
) -> list[Value]:
    """Emit the address of each vector of a `tile` whose top left corner is at matrix[i, j].

    `args` are the intrinsic's arguments, and begin with (matrix, i, j).
    """
    model = context.data_model_manager[signature.args[0]]
    data, strides = (model.get(builder, args[0], name) for name in ("data", "strides"))
    row_stride, column_stride = cgutils.unpack_tuple(builder, strides)
    if tile.columns > 1:
        column_stride = column_stride.type(tile.bits // 8)
    i, j = (context.cast(builder, args[k], signature.args[k], types.intp) for k in (1, 2))

    def advance(address: Value, offset: Value) -> Value:
        return builder.gep(address, [offset], inbounds=True, source_etype=ir.IntType(8))

    corner = advance(advance(data, builder.mul(i, row_stride)), builder.mul(j, column_stride))
    rows = [advance(corner, builder.mul(row_stride, i.type(r))) for r in range(tile.rows)]
    return [advance(rows[r], j.type(v * tile.lanes * tile.bits // 8)) for r, v in tile.places]


@intrinsic
def as_matrix(
    _: TypingContext, array: types.Array, rows: types.Integer, columns: types.Integer
) -> Typed:
    """Return a rows × columns view of the first entries of a contiguous `array`.

    This replaces numba's `reshape`, which costs a call into C.
    """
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
    """Return the same array, typed as having arbitrary strides.

    A function that is given such arrays is compiled once for all layouts.
    """
    return array.copy(layout="A")(array), lambda *arguments: arguments[-1][0]


@intrinsic(prefer_literal=True)
def zeros(_: TypingContext, rows: types.IntegerLiteral, columns: types.IntegerLiteral) -> Typed:
    """Return a float64 tile of zeros. `rows` and `columns` must be compile-time constants."""
    tile = Tile(rows.literal_value, columns.literal_value)
    return tile(rows, columns), lambda context, *_: context.get_value_type(tile)(None)


def _loader(tile: Tile) -> Emitter:
    """Return the emitter of the code that loads this `tile` from the arguments (matrix, i, j)."""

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
    """Return matrix[i : i + rows, j : j + columns] as a float64 tile.

    `rows` and `columns` must be compile-time constants. The matrix's rows must be contiguous,
    unless `columns` is 1.
    """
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
    """Return the tile at matrix[i, j] with this many `rows`, in the matrix's own precision.

    The tile is as wide as `vectors` of the CPU's widest vectors, or is a single column if `vectors`
    is 0. Both sizes must be compile-time constants. The matrix may be float32 or float64.
    """
    bits = matrix.dtype.bitwidth
    lanes = 8 * WIDE_BYTES // bits
    tile = Tile(rows.literal_value, max(vectors.literal_value * lanes, 1), bits)
    return tile(matrix, i, j, rows, vectors), _loader(tile)


@intrinsic(prefer_literal=True)
def prefetch(
    _: TypingContext, array: types.Array, start: types.Integer, vectors: types.IntegerLiteral
) -> Typed:
    """Ask the CPU to bring part of a contiguous `array` into its cache, without waiting for it.

    The part begins at the flat index `start`, and is as long as `vectors` of the widest vectors,
    which must be a compile-time constant. It may lie beyond the array's end.
    """

    def generate(context: BaseContext, builder: IRBuilder, _: Signature, args: Values) -> None:
        data = context.data_model_manager[array].get(builder, args[0], "data")
        first, flag = builder.gep(data, [args[1]]), ir.IntType(32)
        for offset in range(0, vectors.literal_value * WIDE_BYTES, 64):
            line = builder.gep(first, [flag(offset)], source_etype=ir.IntType(8))
            kind = ir.FunctionType(ir.VoidType(), [line.type, flag, flag, flag])
            function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
            builder.call(function, [line, flag(0), flag(3), flag(1)])  # to read, soon, as data

    return types.none(array, types.intp, vectors), generate


@intrinsic
def store(
    _: TypingContext, matrix: types.Array, i: types.Integer, j: types.Integer, tile: Tile
) -> Typed:
    """Write `tile` into `matrix`, with the tile's top left corner at matrix[i, j]."""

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
    """Return the tile x·y + z, computed elementwise from tiles and floats, with broadcasting.

    At least one argument must be a tile. Floats and single columns are rounded to the precision of
    the other tiles. Pass z = −0.0 for a plain product, since adding −0.0 changes no number.
    """
    tiles = [kind for kind in (x, y, z) if isinstance(kind, Tile)]
    rows, columns = max(t.rows for t in tiles), max(t.columns for t in tiles)
    tile = Tile(rows, columns, min(t.bits for t in tiles))

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        def broadcast(kind: types.Type, value: Value) -> list[Value]:
            """Broadcast one operand, and return its vector for each vector of the result."""
            if not isinstance(kind, Tile):
                return [_splat(builder, value, tile)] * len(tile.places)
            vectors = {place: _vector_at(builder, kind, value, *place) for place in kind.places}
            if kind.columns == 1:
                single = ir.VectorType(tile.vector.element, 1)
                vectors = {
                    at: _broadcast_first_lane(builder, builder.fptrunc(vectors[at], single), tile)
                    for at in vectors
                }
            return [vectors[r % kind.rows, v % kind.vectors] for r, v in tile.places]

        operands = zip(*map(broadcast, signature.args, args), strict=True)
        parts = [_multiply_add(builder, tile, *three) for three in operands]
        return cgutils.pack_array(builder, parts)

    return tile(x, y, z), generate


@intrinsic
def subtract_squares(_: TypingContext, row: Tile, tile: Tile) -> Typed:
    """Return the one-row tile `row` minus the sum of the squares in each column of `tile`."""

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        sums = [_vector_at(builder, row, args[0], 0, v) for v in range(row.vectors)]
        for r, v in tile.places:
            part = _vector_at(builder, tile, args[1], r, v)
            sums[v] = _multiply_add(builder, tile, builder.fneg(part), part, sums[v])
        return cgutils.pack_array(builder, sums)

    return row(row, tile), generate


@intrinsic
def numbers(_: TypingContext, column: Tile) -> Typed:
    """Return the entries of a one-column tile as a tuple of floats."""

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        parts = [_vector_at(builder, column, args[0], *at) for at in column.places]
        first = ir.IntType(32)(0)
        return cgutils.pack_array(builder, [builder.extract_element(x, first) for x in parts])

    return types.UniTuple(types.float64, column.rows)(column), generate


@intrinsic
def row_sums(_: TypingContext, tile: Tile) -> Typed:
    """Return the sum of each row of `tile`, as a one-column float64 tile.

    `tile` must be exactly one vector wide.
    """

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        number = tile.vector.element
        kind = ir.FunctionType(number, [number, tile.vector])
        name = f"llvm.vector.reduce.fadd.v{tile.lanes}f{tile.bits}"
        reduce = cgutils.get_or_insert_function(builder.module, kind, name)
        parts = [[number(-0.0), _vector_at(builder, tile, args[0], *at)] for at in tile.places]
        sums = [builder.call(reduce, operands, fastmath=("reassoc",)) for operands in parts]
        sums = [builder.fpext(value, ir.DoubleType()) for value in sums]
        return cgutils.pack_array(builder, [_splat(builder, value, column) for value in sums])

    column = Tile(tile.rows, 1)
    return column(tile), generate


@intrinsic
def divide_by_sqrt(_: TypingContext, x: Tile, y: Tile, floor: types.Float) -> Typed:
    """Return x/(√y + floor) elementwise, accurate to rounding, for float64 tiles x and y ≥ 0.

    Square roots and divisions compete for one slow unit of the CPU. So the root is computed by
    multiplications, in four iterations of Newton's method for 1/√y. The first guess halves the
    exponent in the bits of y, as in the "fast inverse square root", and is right within 4%.
    """

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        integer_vector, floors = ir.VectorType(ir.IntType(64), x.lanes), _splat(builder, args[2], x)

        def quotient(numerator: Value, square: Value) -> Value:
            halved = builder.lshr(builder.bitcast(square, integer_vector), integer_vector(1))
            guess = builder.bitcast(
                builder.sub(integer_vector(0x5FE6EB50C7B537A9), halved), x.vector
            )
            root, half = builder.fmul(square, guess), builder.fmul(guess, x.vector(0.5))
            for _ in range(4):
                defect = _multiply_add(builder, x, builder.fneg(root), half, x.vector(0.5))
                root, half = (
                    _multiply_add(builder, x, value, defect, value) for value in (root, half)
                )
            return builder.fdiv(numerator, builder.fadd(root, floors))

        pairs = [[_vector_at(builder, x, value, *at) for value in args[:2]] for at in x.places]
        return cgutils.pack_array(builder, [quotient(*pair) for pair in pairs])

    return x(x, y, types.float64), generate


@intrinsic(prefer_literal=True)
def fortran(_: TypingContext, routine: types.StringLiteral, arguments: types.BaseTuple) -> Typed:
    """Call the BLAS or LAPACK `routine`, and return the value of its last argument afterwards.

    For LAPACK, that value is the status `info`. `routine` is a constant string, one of "dgemm",
    "dpotrf" and "dsyev". `arguments` is the tuple of its Fortran arguments, with each letter given
    as its character code.
    """

    def generate(
        context: BaseContext, builder: IRBuilder, signature: Signature, args: Values
    ) -> Value:
        pointers = []
        for kind, value in zip(arguments, cgutils.unpack_tuple(builder, args[1]), strict=True):
            if isinstance(kind, types.Array):
                pointers.append(context.make_array(kind)(context, builder, value).data)
            else:  # a letter is passed as an int32, whose low byte Fortran reads
                wanted = types.int32 if isinstance(kind, types.Integer) else types.float64
                scalar = context.cast(builder, value, kind, wanted)
                pointers.append(cgutils.alloca_once_value(builder, scalar))
        declared = ir.FunctionType(ir.VoidType(), [pointer.type for pointer in pointers])
        name = f"qsweep_{routine.literal_value}"
        builder.call(cgutils.get_or_insert_function(builder.module, declared, name), pointers)
        return builder.load(pointers[-1])

    return types.int32(routine, arguments), generate
