"""A value of 32 float64 lanes that Numba kernels keep in vector registers.

Numba's own vectoriser sends running totals through memory and cannot turn a comparison into a
bit mask. LLVM lowers these operations to whatever vectors the processor has, with the same
rounding on all of them. They exist only inside kernels, and none checks its bounds.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, register_model

from distad.arrays import Floats
from distad.kernels.compiler import kernel

type Lanes = Any

WIDTH = 32
_CACHE_LINE = 64
_VECTOR = ir.VectorType(ir.DoubleType(), WIDTH)

# For the helpers of a hot loop: no call, and no atomic reference counts on their arrays.
inlined = kernel(forceinline=True, _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)


def aligned_zeros(*shape: int) -> Floats:
    """Zeros that start on a cache line, so that no vector load straddles two."""
    size = math.prod(shape)
    spare = np.zeros(size + _CACHE_LINE // 8)
    skip = -spare.ctypes.data % _CACHE_LINE // 8
    return spare[skip : skip + size].reshape(shape)


class _LanesType(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


_LANES = _LanesType()
_ROW = types.float64[::1]


def _define_operation(signature: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *operands)`, which writes LLVM code, callable from kernels."""

    def define(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            operands = [
                context.make_array(kind)(context, builder, value).data if kind == _ROW else value
                for kind, value in zip(signature.args, values, strict=True)
            ]
            return emit(builder, *operands)

        # Numba reads the number of operands from the typing function's own parameters.
        typers = {
            1: lambda _, a: (signature, generate),
            2: lambda _, a, b: (signature, generate),
            3: lambda _, a, b, c: (signature, generate),
        }
        return intrinsic(typers[len(signature.args)])

    return define


def _call_intrinsic(builder: Any, name: str, *operands: Any) -> Any:
    signature = ir.FunctionType(_VECTOR, [_VECTOR] * len(operands))
    function = cgutils.get_or_insert_function(builder.module, signature, f"{name}.v{WIDTH}f64")
    return builder.call(function, operands)


def _broadcast_scalar(builder: Any, value: Any) -> Lanes:
    first = builder.insert_element(_VECTOR(ir.Undefined), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))


@_define_operation(_LANES(_ROW))
def load(builder: Any, row: Any) -> Lanes:
    return builder.load(builder.bitcast(row, _VECTOR.as_pointer()), align=8)


@_define_operation(types.void(_ROW, _LANES))
def store(builder: Any, row: Any, lanes: Lanes) -> None:
    builder.store(lanes, builder.bitcast(row, _VECTOR.as_pointer()), align=8)


@_define_operation(_LANES(types.float64))
def spread(builder: Any, value: Any) -> Lanes:
    """The same value in every lane."""
    return _broadcast_scalar(builder, value)


@_define_operation(_LANES(_LANES, types.float64, _LANES))
def add_multiple(builder: Any, total: Lanes, factor: Any, a: Lanes) -> Lanes:
    """`total + factor * a`"""
    return _call_intrinsic(builder, "llvm.fmuladd", _broadcast_scalar(builder, factor), a, total)


@_define_operation(_LANES(_LANES, _LANES))
def add(builder: Any, a: Lanes, b: Lanes) -> Lanes:
    return builder.fadd(a, b)


@_define_operation(_LANES(_LANES, _LANES))
def subtract(builder: Any, a: Lanes, b: Lanes) -> Lanes:
    return builder.fsub(a, b)


@_define_operation(_LANES(_LANES, _LANES))
def add_square(builder: Any, total: Lanes, a: Lanes) -> Lanes:
    """`total + a * a`, rounded once."""
    return _call_intrinsic(builder, "llvm.fma", a, a, total)


@_define_operation(_LANES(_LANES))
def absolute(builder: Any, a: Lanes) -> Lanes:
    return _call_intrinsic(builder, "llvm.fabs", a)


@_define_operation(_LANES(_LANES))
def nonzero(builder: Any, a: Lanes) -> Lanes:
    """1 in the lanes that are not 0."""
    return builder.uitofp(builder.fcmp_ordered("!=", a, _VECTOR(None)), _VECTOR)


@_define_operation(_LANES(_LANES, _LANES))
def larger(builder: Any, a: Lanes, b: Lanes) -> Lanes:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


@_define_operation(_LANES(_LANES, _LANES))
def smaller(builder: Any, a: Lanes, b: Lanes) -> Lanes:
    return builder.select(builder.fcmp_ordered("<", a, b), a, b)


@_define_operation(_LANES(_LANES, _LANES))
def one_if_at_most(builder: Any, a: Lanes, b: Lanes) -> Lanes:
    return builder.uitofp(builder.fcmp_ordered("<=", a, b), _VECTOR)


@_define_operation(_LANES(_LANES))
def shift_up(builder: Any, a: Lanes) -> Lanes:
    """Each value in the next lane, and 0 in the first."""
    indices = ir.VectorType(ir.IntType(32), WIDTH)([WIDTH, *range(WIDTH - 1)])
    return builder.shuffle_vector(a, _VECTOR(None), indices)


@_define_operation(types.int64(_LANES, _LANES))
def at_most(builder: Any, a: Lanes, b: Lanes) -> Any:
    """A mask with bit i set where `a[i] <= b[i]`."""
    bits = builder.bitcast(builder.fcmp_ordered("<=", a, b), ir.IntType(WIDTH))
    return builder.zext(bits, ir.IntType(64))


@_define_operation(types.int64(types.int64))
def first_lane(builder: Any, mask: Any) -> Any:
    """The lowest set bit of a mask that is not empty."""
    return builder.cttz(mask, cgutils.true_bit)


@_define_operation(types.int64(types.int64))
def lane_count(builder: Any, mask: Any) -> Any:
    return builder.ctpop(mask)
