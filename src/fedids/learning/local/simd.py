"""Writing a function of float vectors, which LLVM compiles for this processor within a fraction of a second.

Python runs once, and each operation on a `Value` appends an instruction. A `for` over `Function.range`,
`pieces` or `set_bits` writes a loop of the compiled function.
"""

import ctypes
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any

import llvmlite.binding as llvm
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from fedids.features.inputs import Floats

LANES = 16  # a vector's length is a multiple of this; LLVM splits it over the registers that there are
WORD_BITS = 64
_FLOAT, _INDEX, _POINTER = ir.FloatType(), ir.IntType(WORD_BITS), ir.PointerType()


def _operator(on_floats: str, on_integers: str) -> Callable[["Value", "Operand"], "Value"]:
    def apply(left: "Value", right: "Operand") -> "Value":
        code, other = left.function.code, left.like(right).ir
        if left.ir.type == _INDEX:
            return Value(left.function, getattr(code, on_integers)(left.ir, other))
        return Value(left.function, getattr(code, on_floats)(left.ir, other, flags=["contract"]))

    return apply


@dataclass(frozen=True)
class Value:
    """An index, a float or a vector of floats. A number or a float on the right is repeated to fit."""

    function: "Function"
    ir: Any

    __add__ = _operator("fadd", "add")
    __sub__ = _operator("fsub", "sub")
    __mul__ = _operator("fmul", "mul")
    __truediv__ = _operator("fdiv", "udiv")

    def like(self, other: "Operand") -> "Value":
        code, kind = self.function.code, self.ir.type
        if not isinstance(other, Value):
            return Value(self.function, kind(other))
        if other.ir.type == kind:
            return other
        first = Value(self.function, code.insert_element(kind(ir.Undefined), other.ir, _INDEX(0)))
        return first.shuffled(first, [0] * kind.count)

    def shuffled(self, other: "Value", lanes: list[int]) -> "Value":
        """The given lanes of the two vectors end to end."""
        order = ir.VectorType(ir.IntType(32), len(lanes))(lanes)
        return Value(self.function, self.function.code.shuffle_vector(self.ir, other.ir, order))

    def where(self, left: "Value", comparison: str, right: "Operand", otherwise: "Operand" = 0.0) -> "Value":
        holds = self.function.code.fcmp_ordered(comparison, left.ir, left.like(right).ir)
        return Value(self.function, self.function.code.select(holds, self.ir, self.like(otherwise).ir))

    def nonzero(self) -> "Value":
        """A word with a one for each lane that is not zero."""
        code, kind = self.function.code, self.ir.type
        bits = code.bitcast(code.fcmp_unordered("!=", self.ir, kind(0)), ir.IntType(kind.count))
        return Value(self.function, code.zext(bits, _INDEX))

    def sqrt(self) -> "Value":
        return self.function.call("sqrt", self.ir.type, self.ir)

    def abs(self) -> "Value":
        return self.function.call("fabs", self.ir.type, self.ir)

    def folded(self) -> "Value":
        """The sum of the vector's stretches of LANES."""
        starts = range(0, self.ir.type.count, LANES)
        return reduce(add, (self.shuffled(self, list(range(start, start + LANES))) for start in starts))

    def sum(self) -> "Value":
        return self.function.call("vector.reduce.fadd", _FLOAT, _FLOAT(0), self.ir, assume=("reassoc",))

    def max(self) -> "Value":
        return self.function.call("vector.reduce.fmax", _FLOAT, self.ir, assume=("nnan",))

    def exp(self) -> "Value":
        """For values from -80 to 0, as 2**n * exp(rest). LLVM's own calls the C library for each lane."""
        code, integers = self.function.code, ir.VectorType(ir.IntType(32), self.ir.type.count)
        n = self.function.call("rint", self.ir.type, (self * 1.4426950408889634).ir)
        rest, series = self - n * 0.6931471805599453, self.like(1.0)
        for term in range(6, 0, -1):
            series = series * (rest * (1 / term)) + 1.0
        power = code.shl(code.fptosi((n + 127.0).ir, integers), integers(23))
        return series * Value(self.function, code.bitcast(power, self.ir.type))


Operand = Value | float


class Variable:
    """A value that a loop carries along."""

    def __init__(self, first: Value) -> None:
        self._function, self._kind = first.function, first.ir.type
        with self._function.code.goto_entry_block():
            self._slot = self._function.code.alloca(self._kind)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(self._function, self._function.code.load(self._slot, typ=self._kind))

    @value.setter
    def value(self, new: Value) -> None:
        self._function.code.store(new.ir, self._slot)


@dataclass(frozen=True)
class Address:
    """Of a float in an array."""

    function: "Function"
    ir: Any

    def __add__(self, floats: Value | int) -> "Address":
        offset = floats.ir if isinstance(floats, Value) else _INDEX(floats)
        return Address(self.function, self.function.code.gep(self.ir, [offset], source_etype=_FLOAT))

    def number(self) -> Value:
        return Value(self.function, self.function.code.load(self.ir, typ=_FLOAT))

    def unless_negative(self, index: Value, otherwise: "Address") -> "Address":
        code = self.function.code
        return Address(
            self.function, code.select(code.icmp_signed("<", index.ir, _INDEX(0)), otherwise.ir, self.ir)
        )

    def prefetch(self) -> None:
        """Into the second-level cache, for reading."""
        self.function.call("prefetch", ir.VoidType(), self.ir, *map(ir.IntType(32), (0, 2, 1)))

    def word(self) -> Value:
        """A word takes the room of two floats."""
        return Value(self.function, self.function.code.load(self.ir, typ=_INDEX, align=4))

    def store_word(self, word: Value) -> None:
        self.function.code.store(word.ir, self.ir, align=4)

    def load(self, count: int, padding: float = 0.0) -> Value:
        """So many floats, and no more are read: the vector's other lanes have `padding`."""
        filler = self.function.vector(count, padding).ir
        if count == filler.type.count:
            return Value(self.function, self.function.code.load(self.ir, typ=filler.type, align=4))
        return self.function.call("masked.load", filler.type, self.ir, _first(count, filler), filler)

    def store(self, vector: Value, count: int) -> None:
        if count == vector.ir.type.count:
            self.function.code.store(vector.ir, self.ir, align=4)
        else:
            self.function.call("masked.store", ir.VoidType(), vector.ir, self.ir, _first(count, vector.ir))


def _first(count: int, vector: Any) -> Any:
    lanes = vector.type.count
    return ir.VectorType(ir.IntType(1), lanes)([int(lane < count) for lane in range(lanes)])


class Function:
    """Takes a `count`, and so many `arrays` of floats or words."""

    def __init__(self, arrays: int) -> None:
        self._module = ir.Module()
        signature = ir.FunctionType(ir.VoidType(), [_INDEX, *[_POINTER] * arrays])
        function = ir.Function(self._module, signature, "run")
        self.code = ir.IRBuilder(function.append_basic_block())
        self.count = Value(self, function.args[0])
        self.arrays = [Address(self, argument) for argument in function.args[1:]]

    def vector(self, count: int, value: float = 0.0) -> Value:
        return Value(self, ir.VectorType(_FLOAT, count + -count % LANES)(value))

    def call(self, intrinsic: str, result: Any, *arguments: Any, assume: tuple[str, ...] = ()) -> Value:
        # LLVM corrects the suffix, which has only to differ between signatures.
        kinds = [argument.type for argument in arguments]
        name = f"llvm.{intrinsic}.v{max(getattr(kind, 'count', 1) for kind in kinds)}"
        known = self._module.globals.get(name)
        function = known or ir.Function(self._module, ir.FunctionType(result, kinds), name)
        return Value(self, self.code.call(function, arguments, fastmath=assume))

    def _while(self, variable: Variable, differs_from: Value) -> Iterator[Value]:
        test, body, after = (self.code.append_basic_block() for _ in range(3))
        self.code.branch(test)
        self.code.position_at_end(test)
        self.code.cbranch(self.code.icmp_unsigned("!=", variable.value.ir, differs_from.ir), body, after)
        self.code.position_at_end(body)
        yield variable.value
        self.code.branch(test)
        self.code.position_at_end(after)

    def range(self, count: Value | int) -> Iterator[Value]:
        counter = Variable(self.count.like(0))
        for number in self._while(counter, self.count.like(count)):
            counter.value = number + 1
            yield number

    def pieces(self, total: int, size: int) -> Iterator[tuple[Value, int]]:
        """The start and the length of each stretch of at most `size`."""
        if total >= size:
            yield from ((number * size, size) for number in self.range(total // size))
        if total % size:
            yield self.count.like(total - total % size), total % size

    def set_bits(self, word: Value) -> Iterator[Value]:
        """The places of a word's ones."""
        left = Variable(word)
        for bits in self._while(left, word.like(0)):
            left.value = Value(self, self.code.and_(bits.ir, (bits - 1).ir))
            yield Value(self, self.code.cttz(bits.ir, ir.IntType(1)(1)))

    def compile(self) -> "Compiled":
        self.code.ret_void()
        return Compiled(str(self._module), len(self.arrays))


class Compiled:
    """Runs without the interpreter's lock. It checks no bounds: the caller answers for the arrays' sizes."""

    def __init__(self, source: str, arrays: int) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        features = llvm.get_host_cpu_features().flatten()
        machine = target.create_target_machine(llvm.get_host_cpu_name(), features, jit=True)
        module = llvm.parse_assembly(source)
        module.verify()
        passes = llvm.create_new_module_pass_manager()  # the usual ones take twice as long, and gain nothing
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        self._engine = llvm.create_mcjit_compiler(module, machine)  # owns the code
        self._engine.finalize_object()
        signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * arrays)
        self._run = signature(self._engine.get_function_address("run"))

    def __call__(self, count: int, *arrays: Floats | NDArray[np.int64]) -> None:
        assert all(array.dtype in (np.float32, np.int64) and array.flags.c_contiguous for array in arrays)
        self._run(count, *(array.ctypes.data for array in arrays))


def floats_in_registers() -> int:
    """How long a running sum may be, and leave registers for its terms."""
    return 128 if llvm.get_host_cpu_features().get("avx512f") else 64
