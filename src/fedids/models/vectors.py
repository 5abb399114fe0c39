"""A few operations on short vectors of floats, for compiled loops that multiply matrices.

A matrix product is fast only if its running sums stay in the processor's registers, and Numba cannot keep a
slice of an array there. A vector is a value of fixed length, which LLVM splits over the registers that the
processor has. Each docstring gives the same operation in NumPy. The arrays are flat and contiguous.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.extending import intrinsic, models, register_model

NARROW = 16
WIDE = 64 if binding.get_host_cpu_features().get("avx512f") else NARROW
"""Four vectors of this many floats fit in the registers, and leave room for their terms."""


class _Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector{lanes}")
        self.lanes = lanes


@register_model(_Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: _Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(ir.FloatType(), vector.lanes))  # type: ignore[no-untyped-call]


def _operation(function: Any) -> Any:
    return intrinsic(prefer_literal=True)(function)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, vector: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), vector.as_pointer())


@_operation
def load(_: Any, array: Any, at: Any, lanes: Any) -> Any:
    """`load(array, at, lanes)` returns `array[at : at + lanes]`. The number of lanes must be a constant."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, signature, arguments, vector), align=4)

    return _Vector(lanes.literal_value)(array, types.intp, lanes), generate


@_operation
def store(_: Any, array: Any, at: Any, vector: Any, floor: Any) -> Any:
    """`store(array, at, vector, floor)` writes `np.maximum(vector, floor)` from `array[at]` on."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        values, least = arguments[2], _repeated(builder, arguments[3], arguments[2].type)
        values = builder.select(builder.fcmp_ordered("<", values, least), least, values)
        builder.store(values, _address(context, builder, signature, arguments, values.type), align=4)

    return types.void(array, types.intp, vector, types.float32), generate


@_operation
def multiply_add(_: Any, number: Any, vector: Any, total: Any) -> Any:
    """`multiply_add(number, vector, total)` returns `number * vector + total`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        factor = _repeated(builder, arguments[0], arguments[1].type)
        product = builder.fmul(factor, arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return vector(types.float32, vector, total), generate


@_operation
def dot(_: Any, left: Any, right: Any) -> Any:
    """`dot(left, right)` returns `np.dot(left, right)`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        products, number = builder.fmul(*arguments, flags=["contract"]), ir.FloatType()
        name = f"llvm.vector.reduce.fadd.v{left.lanes}f32"
        add_up = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(number, [number, products.type]))
        return builder.call(add_up, [number(-0.0), products], fastmath=["reassoc", "contract"])

    return types.float32(left, right), generate


@_operation
def nonzero_bits(_: Any, vector: Any) -> Any:
    """`nonzero_bits(vector)` returns `sum(1 << lane for lane in np.flatnonzero(vector))`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        nonzero = builder.fcmp_unordered("!=", arguments[0], arguments[0].type(0))
        return builder.zext(builder.bitcast(nonzero, ir.IntType(vector.lanes)), ir.IntType(64))

    return types.uint64(vector), generate


def _repeated(builder: Any, number: Any, vector: Any) -> Any:
    index = ir.IntType(32)
    first = builder.insert_element(vector(ir.Undefined), number, index(0))
    return builder.shuffle_vector(first, first, ir.VectorType(index, vector.count)(None))
