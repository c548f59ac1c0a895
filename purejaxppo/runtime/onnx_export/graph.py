"""Builds an ONNX graph whose only dynamic dimension is the batch size."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from purejaxppo import __version__
from purejaxppo.runtime.onnx_export.dtypes import UnsupportedError, get_storage_dtype

try:
    import onnx
    from onnx import helper, numpy_helper
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "an ONNX export needs onnx, from purejaxppo's onnx extra: pip install onnx"
    ) from error

OPSET = 18  # fixed, since the library's default is newer than many runtimes accept

type Dimension = Any  # an int, or a symbolic expression, whose class JAX does not export
type ShapesByName = Mapping[str, jax.ShapeDtypeStruct]


class Graph:
    """Each `add_` method returns the name of a tensor. Equal tensors are added once."""

    def __init__(self, inputs: ShapesByName) -> None:
        self._inputs = inputs
        self._batch_size = next(iter(inputs.values())).shape[0]
        self._nodes: dict[tuple[str, ...], onnx.NodeProto] = {}
        self._constants: dict[tuple[object, ...], onnx.TensorProto] = {}

    def add_node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}_{len(self._nodes)}"
        node = helper.make_node(operator, inputs, [name], name, **attributes)
        return self._nodes.setdefault((operator, *inputs, repr(attributes)), node).name

    def add_constant(self, value: ArrayLike | Sequence[int], dtype: DTypeLike = np.int64) -> str:
        array = np.asarray(value, dtype).astype(get_storage_dtype(dtype))
        key = (array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest())
        tensor = numpy_helper.from_array(array, f"constant_{len(self._constants)}")
        return self._constants.setdefault(key, tensor).name

    def add_cast(self, tensor: str, dtype: DTypeLike) -> str:
        """Round to `dtype`, and hold the result in its storage dtype."""
        for target in dict.fromkeys([np.dtype(dtype), get_storage_dtype(dtype)]):
            tensor = self.add_node("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(target))
        return tensor

    def add_shape(self, shape: Sequence[Dimension]) -> str:
        """Add int64 [len(shape)]. A symbolic dimension must be a multiple of the batch size."""
        is_symbolic = [jax.export.is_symbolic_dim(size) for size in shape]
        if not any(is_symbolic):
            return self.add_constant(shape)
        batch_size = self.add_node("Shape", next(iter(self._inputs)), end=1)
        parts = []
        for size, depends_on_batch in zip(shape, is_symbolic, strict=True):
            factor = size // self._batch_size if depends_on_batch else size
            is_multiple = not depends_on_batch or factor * self._batch_size == size
            if jax.export.is_symbolic_dim(factor) or not is_multiple:
                raise UnsupportedError(f"a dimension of size {size}")
            part = self.add_constant([factor])
            parts.append(self.add_node("Mul", batch_size, part) if depends_on_batch else part)
        return self.add_node("Concat", *parts, axis=0)

    def add_reshape(self, tensor: str, shape: Sequence[Dimension]) -> str:
        # Runtimes infer more from a constant shape than from a computed one.
        sizes = [-1 if jax.export.is_symbolic_dim(size) else size for size in shape]
        if sizes.count(-1) > 1 or 0 in sizes:
            return self.add_node("Reshape", tensor, self.add_shape(shape), allowzero=1)
        return self.add_node("Reshape", tensor, self.add_constant(sizes))

    def add_transpose(self, tensor: str, permutation: Sequence[int]) -> str:
        if list(permutation) == sorted(permutation):
            return tensor
        return self.add_node("Transpose", tensor, perm=list(permutation))

    def serialize(self, outputs: ShapesByName, tensors: Sequence[str]) -> bytes:
        """Return the checked model, in which `tensors` are named as in `outputs`."""
        renames = [
            helper.make_node("Identity", [tensor], [name])
            for name, tensor in zip(outputs, tensors, strict=True)
        ]
        graph = helper.make_graph(
            [*self._nodes.values(), *renames],
            "policy",
            _describe_tensors(self._inputs),
            _describe_tensors(outputs),
            list(self._constants.values()),
        )
        model = helper.make_model_gen_version(
            graph,
            opset_imports=[helper.make_opsetid("", OPSET)],
            producer_name="purejaxppo",
            producer_version=__version__,
        )
        try:
            onnx.checker.check_model(model, full_check=True)
        except onnx.shape_inference.InferenceError as error:
            raise UnsupportedError(f"a dtype that an ONNX operator lacks: {error}") from error
        return model.SerializeToString()


def _describe_tensors(shapes: ShapesByName) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_tensor_value_info(
            name,
            helper.np_dtype_to_tensor_dtype(get_storage_dtype(array.dtype)),
            [str(size) if jax.export.is_symbolic_dim(size) else size for size in array.shape],
        )
        for name, array in shapes.items()
    ]
