"""Users' Flax modules and recurrent cells, Linen or NNX, as functions of named parameters.

Flax is slow to import, so this file is loaded only once a config holds such a module.
"""

import flax.core
import flax.errors
import flax.linen as nn
import jax
from flax import nnx
from flax.traverse_util import flatten_dict

from purejaxppo.networks.architecture import Module
from purejaxppo.networks.dense import Params
from purejaxppo.support.trees import PyTree
from purejaxppo.xla.sequential_vmap import map_runs_sequentially

_WHY_STATELESS = (
    "PPO needs a network that gives the same output when it acts and when it learns: "
    "use LayerNorm in place of batch statistics, and no dropout"
)


def check_module(field: str, module: object) -> Module:
    """Return `module` if it can serve as a network; raise otherwise."""
    if isinstance(module, nnx.Module):
        raise TypeError(
            f"{field} is an NNX module that already has its weights; pass "
            f"`lambda rngs: {type(module).__name__}(..., rngs=rngs)`, so each run draws its own"
        )
    if isinstance(module, type) and issubclass(module, nn.Module):
        raise TypeError(f"{field} is the class {module.__name__}; pass an instance of it")
    if not callable(module):
        raise TypeError(
            f"{field} must be a name, a Linen module or `lambda rngs: NNXModule(...)`, "
            f"not {module!r}"
        )
    return module


def init(module: Module, rng: jax.Array, *inputs: PyTree) -> Params:
    # Flax's orthogonal weights come from a QR, and a batch of them can deadlock jaxlib on a CPU.
    return map_runs_sequentially(lambda: _init(module, rng, inputs))


def _init(module: Module, rng: jax.Array, inputs: tuple[PyTree, ...]) -> Params:
    if not isinstance(module, nn.Module):
        params, _ = _split_variables(_build_nnx(module, rng))
        return {name: variable.get_value() for name, variable in params.items()}
    variables = nn.unbox(module.init(rng, *inputs))
    params = flax.core.unfreeze(variables.get("params", {}))
    if collections := sorted(set(variables) - {"params"}):
        try:  # a module runs without the collections that it only sows into
            jax.eval_shape(module.apply, {"params": params}, *inputs)
        except flax.errors.FlaxError as error:
            raise ValueError(
                f"{type(module).__name__} keeps {', '.join(collections)}. {_WHY_STATELESS}"
            ) from error
    return params


def apply(module: Module, params: Params, *inputs: PyTree) -> tuple[PyTree, dict[str, PyTree]]:
    """Return the module's output, and what it sows by path."""
    if not isinstance(module, nn.Module):
        # Building it anew keeps its constants; the compiler drops the unused initial weights.
        return _apply_nnx(_build_nnx(module, jax.random.key(0)), params, inputs)
    try:
        output, sown = module.apply({"params": params}, *inputs, mutable=nn.DenyList("params"))
    except flax.errors.InvalidRngError as error:
        raise ValueError(
            f"{type(module).__name__} draws random numbers, as dropout does. {_WHY_STATELESS}"
        ) from error
    intermediates: dict[str, PyTree] = {}
    for collection in sown.values():
        for path, value in flatten_dict(collection, sep="/").items():
            if path in intermediates:
                raise ValueError(
                    f"{type(module).__name__} sows {path!r} into two collections; rename one"
                )
            intermediates[path] = value
    return output, intermediates


def initial_carry(cell: Module, input_shape: tuple[int, ...]) -> PyTree:
    """The memory of a cell at the start of an episode, for inputs [B, F]."""
    key = jax.random.key(0)
    is_linen = isinstance(cell, nn.Module)
    built = cell if is_linen else _build_nnx(cell, key)
    if not hasattr(built, "initialize_carry"):
        raise TypeError(
            f"memory must be a recurrent cell such as GRUCell, with initialize_carry and a call "
            f"from (carry, inputs) to (carry, outputs); {type(built).__name__} is not one"
        )
    if is_linen:
        return built.initialize_carry(key, input_shape)
    return built.initialize_carry(input_shape, nnx.Rngs(key))


def _build_nnx(factory: Module, rng: jax.Array) -> PyTree:
    built = factory(nnx.Rngs(rng))
    if not isinstance(built, nnx.Module):
        raise TypeError(f"{factory!r} must return an NNX module, not {type(built).__name__}")
    return built


def _apply_nnx(
    module: PyTree, params: Params, inputs: tuple[PyTree, ...]
) -> tuple[PyTree, dict[str, PyTree]]:
    """Call `module` with these weights. Its other variables may exist, but must not change."""
    weights, others = _split_variables(module)
    for name, variable in weights.items():
        variable.set_value(params[name])
    before = {name: variable.get_raw_value() for name, variable in others.items()}
    output, sown = nnx.capture(_call_capturing, nnx.Intermediate)(module, *inputs)
    for name, variable in others.items():
        if variable.get_raw_value() is not before[name]:
            raise ValueError(
                f"{type(module).__name__} changes its {type(variable).__name__} {name} when "
                f"called. {_WHY_STATELESS}"
            )
    return output, {"/".join(map(str, path)): x.get_value() for path, x in nnx.to_flat_state(sown)}


def _call_capturing(module: PyTree, *inputs: PyTree) -> PyTree:
    # `nnx.capture` adds an attribute to every submodule, which an `nnx.Dict` would list as an item.
    for _, submodule in list(nnx.iter_modules(module)):
        if isinstance(submodule, nnx.Dict):
            submodule.pop("__captures__", None)
    return module(*inputs)


def _split_variables(module: nnx.Module) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """An NNX module's weights, and its other variables, by name."""
    weights, others = {}, {}
    for path, node in nnx.iter_graph(module):
        name = ".".join(map(str, path))
        if isinstance(node, nnx.Param):
            weights[name] = node
        elif isinstance(node, nnx.Variable):
            others[name] = node
        elif isinstance(node, nnx.Dropout) and node.rate and not node.deterministic:
            raise ValueError(f"{type(module).__name__} has dropout at {name}. {_WHY_STATELESS}")
    return weights, others
