"""Checks a caller's tensors against a function's inputs, before any native code sees them."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.program.listing import format_type
from tilewright.runtime.program.program import Function, TensorInfo
from tilewright.runtime.tensors.buffers import Buffer, copy_to, device_of, is_writeable, on_host
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.device import CPU, Device
from tilewright.runtime.tensors.tensor import Tensor, as_array, own_array, shared_array
from tilewright.runtime.tensors.weights import some_of

Shape: TypeAlias = tuple[int, ...]

_READY = 0x101  # NumPy's flags C_CONTIGUOUS and ALIGNED.


def typed(info: TensorInfo, value: object, role: str = "input") -> Buffer:
    """The value as an array of the right element type, in any layout and on any device."""
    what = f"{role} '{info.name}'"
    return _of_type(info, as_array(value, what, dtypes.to_numpy(info.dtype)), what)


def _of_type(info: TensorInfo, array: Buffer, what: str) -> Buffer:
    if array.dtype != dtypes.to_numpy(info.dtype) and array.dtype.name != info.dtype:
        raise Error(
            f"{what} must be {info.dtype}, but is {array.dtype.name}; convert it with "
            f".astype('{info.dtype}')"
        )
    return array


def borrowed(
    info: TensorInfo, value: object, role: str, *, written: bool, device: Device | None = None
) -> Buffer:
    """A row-major array over the caller's own memory, which must be on `device` if one is given."""
    what = f"{role} '{info.name}'"
    array = _of_type(info, shared_array(value, what), what)
    if device is not None and (found := device_of(array)) != device:
        raise Error(
            f"{what} is used in place, so it must be on {device}, but is on {found}; copy it "
            f"there with tw.tensor(x, '{device}')"
        )
    if not isinstance(array, DeviceArray) and not _is_ready(array):
        raise Error(
            f"{what} is used in place, so it must be contiguous in row-major order, aligned to its "
            "elements and in native byte order; tw.tensor makes such a copy"
        )
    if written and not is_writeable(array):
        raise Error(f"{what} is written to, but is read-only; pass a tensor from tw.empty")
    return array


def _is_ready(array: Array) -> bool:
    return array.flags.num & _READY == _READY and array.dtype.isnative


def _overlap(first: Buffer, second: Buffer) -> bool:
    if isinstance(first, DeviceArray):
        return isinstance(second, DeviceArray) and first.overlaps(second)
    return not isinstance(second, DeviceArray) and np.may_share_memory(first, second)


def check_shape(info: TensorInfo, shape: Shape, role: str = "input") -> None:
    """Check the rank and the fixed dimensions."""
    if len(shape) != len(info.shape):
        problem = f"has rank {len(shape)}, not {len(info.shape)}"
    else:
        for axis, (size, wanted) in enumerate(zip(shape, info.shape)):
            if size != wanted and isinstance(wanted, int):
                problem = f"has size {size} on axis {axis}, not {wanted}"
                break
        else:
            return
    raise Error(
        f"{role} '{info.name}' of shape {list(shape)} {problem}; pass a tensor of "
        f"{format_type(info.dtype, info.shape)}, or compile for this shape"
    )


class Signature:
    def __init__(self, function: Function, others: Sequence[Function] = ()) -> None:
        self.function = function
        self.others = [Signature(other) for other in others]
        """The functions for other ranks of the inputs that declare none."""
        self.ranks = [len(info.shape) for info in function.inputs]
        self._names = [info.name for info in function.inputs]
        self._dtypes = [dtypes.to_numpy(info.dtype) for info in function.inputs]
        self._written = [index for index, info in enumerate(function.inputs) if info.written]

    def in_order(self, inputs: Mapping[str, object]) -> list[object]:
        """A dictionary's values, in the function's order."""
        given: Any = inputs
        if not isinstance(given, (dict, Mapping)):  # `dict` comes first, as the quicker test.
            raise Error(
                f"the inputs must be a dictionary, not a {type(inputs).__name__}; its keys are "
                f"{some_of(self._names)}"
            )
        try:
            values = [inputs[name] for name in self._names]
        except KeyError:
            raise self._wrong_names(inputs) from None
        if len(inputs) != len(values):
            raise self._wrong_names(inputs)
        return values

    def for_shapes(self, shapes: Sequence[Shape]) -> "Signature":
        """This signature, or the one among `others` that has the ranks of these shapes."""
        ranks = list(map(len, shapes))
        for signature in (self, *self.others):
            if signature.ranks == ranks:
                return signature
        for index, shape in enumerate(shapes):
            self.check_input(index, shape)
        raise self._wrong_ranks(dict(zip(self._names, ranks)))

    def check_input(self, index: int, shape: Shape) -> None:
        """Check one input's rank and fixed dimensions."""
        infos = {x.ranks[index]: x.function.inputs[index] for x in (*self.others, self)}
        if len(infos) > 1 and len(shape) not in infos:
            raise self._wrong_ranks({self._names[index]: len(shape)})
        check_shape(infos.get(len(shape), self.function.inputs[index]), shape)

    def for_cpu(self, values: Sequence[Any]) -> list[Array]:
        """The values as arrays that the CPU's kernels can use, copied only if they must be."""
        if len(values) != len(self._names):
            raise self._wrong_count(len(values))
        arrays = list(values)
        for index, dtype in enumerate(self._dtypes):
            if type(value := arrays[index]) is Tensor:
                value = arrays[index] = own_array(value)
            if not (
                type(value) is np.ndarray
                and value.dtype is dtype  # pyright: ignore[reportUnknownMemberType]
                and value.flags.num & _READY == _READY
            ):
                arrays[index] = self._convert(self.function.inputs[index], values[index])
        for index in self._written:
            info = self.function.inputs[index]
            arrays[index] = borrowed(info, values[index], "argument", written=True, device=CPU)
            self._check_apart(index, arrays)
        return arrays

    def for_gpu(self, values: Sequence[object]) -> list[Buffer]:
        """The values as arrays on whichever device they are. The run stages what it must."""
        if len(values) != len(self._names):
            raise self._wrong_count(len(values))
        arrays: list[Buffer] = []
        for info, dtype, value in zip(self.function.inputs, self._dtypes, values):
            if info.written:
                arrays.append(borrowed(info, value, "argument", written=True))
            elif type(value) is Tensor and type(x := own_array(value)) is DeviceArray:
                arrays.append(x if x.dtype is dtype else typed(info, value))
            else:
                arrays.append(typed(info, value))
        for index in self._written:
            self._check_apart(index, arrays)
        return arrays

    def check_shapes(self, shapes: Sequence[Shape]) -> None:
        """Check ranks and fixed dimensions, and that dimensions of the same name are equal."""
        first: dict[str, tuple[int, str, int]] = {}
        for info, shape in zip(self.function.inputs, shapes):
            check_shape(info, shape)
            for axis, name in enumerate(info.shape):
                if isinstance(name, str):
                    size, owner, place = first.setdefault(name, (shape[axis], info.name, axis))
                    if size != shape[axis]:
                        raise Error(
                            f"dimension '{name}' is {size} in input '{owner}' (axis {place}) but "
                            f"{shape[axis]} in input '{info.name}' (axis {axis}); pass equal "
                            "sizes, or compile with None for it in input_shapes to make it "
                            "independent"
                        )

    def _check_apart(self, index: int, arrays: Sequence[Buffer]) -> None:
        """Kernels assume that an argument which they write overlaps no other."""
        for other, name in enumerate(self._names):
            if other != index and _overlap(arrays[index], arrays[other]):
                raise Error(
                    f"argument '{self._names[index]}' is written to, but overlaps argument "
                    f"'{name}'; pass separate tensors"
                )

    def _convert(self, info: TensorInfo, value: object) -> Array:
        array = on_host(typed(info, value))
        return array if _is_ready(array) else on_host(copy_to(array, CPU))

    def _wrong_ranks(self, ranks: Mapping[str, int]) -> Error:
        given = " and ".join(f"input '{name}' of rank {rank}" for name, rank in ranks.items())
        return Error(
            f"the module has no code for {given}; if the model accepts that, compile it with "
            "such shapes in input_shapes"
        )

    def _wrong_count(self, count: int) -> Error:
        return Error(
            f"'{self.function.name}' got {count} tensors, but takes {len(self._names)}; "
            f"pass {some_of(self._names)}"
        )

    def _wrong_names(self, inputs: Mapping[str, object]) -> Error:
        missing = [name for name in self._names if name not in inputs]
        unknown = [name for name in inputs if name not in self._names]
        problems = [f"missing input {some_of(missing)}"] if missing else []
        problems += [f"unknown input {some_of(unknown)}"] if unknown else []
        return Error(f"{' and '.join(problems)}; pass exactly {some_of(self._names)}")
