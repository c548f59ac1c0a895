"""Writes a policy as an ONNX model or a `jax.export` program, which act without this package."""

from collections.abc import Callable, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
from flax.traverse_util import unflatten_dict
from jax.flatten_util import ravel_pytree

from purejaxppo.divergence import check_not_diverged
from purejaxppo.envs.base import use_highest_precision
from purejaxppo.policy import Policy
from purejaxppo.runtime.files import LocalPath, parse_output_file, write_atomically
from purejaxppo.support.trees import PyTree, flatten_with_names, format_leaf_path

PLATFORMS = ("cpu", "cuda", "tpu")
ONNX_SUFFIX = ".onnx"
SUFFIXES = (".jaxexport", ".jax", ".export", ".bin")
_INPUT_TYPES = {"number": jnp.float32, "flag": bool, "choice": jnp.int32}


def export(
    path: LocalPath, policy: Policy, *, deterministic: bool = True, like: PyTree = None
) -> None:
    """Write the actor, with its scaling, for an ONNX runtime or for `jax.export.deserialize`.

    The program takes raw observations [B, ...] for any B, and gives valid actions [B, ...]:

        action = call(obs)
        action, memory = call(obs, memory, episode_start)    # memory [B, M], episode_start [B]

    Args:
        path: File to write. ".onnx" selects ONNX; a suffix in `SUFFIXES`, or none, `jax.export`.
        policy: One policy.
        deterministic: If False, the program samples, and takes a key as its last argument.
            ONNX needs True.
        like: Any observation, if the policy's module reads a structure other than nested dicts,
            such as a named tuple. The program still takes nested dicts.

    Raises:
        ValueError: If `path` has another format's suffix, `policy` is a batch, or a module uses
            an operation that is not converted to ONNX.
        ModuleNotFoundError: If the format's extra, `onnx` or `export`, is not installed.
        FloatingPointError: If the policy's run diverged.
    """
    if not isinstance(policy, Policy):
        raise TypeError(f"export needs a Policy, like result.policy, not {type(policy).__name__}")
    check_not_diverged(policy.divergence)
    file = parse_output_file(path, "policy.jaxexport")
    is_onnx = file.suffix.lower() == ONNX_SUFFIX
    if not is_onnx:
        _check_suffix(file)
    elif not deterministic:
        raise ValueError(
            "an ONNX export must be deterministic, since ONNX has no random keys; to sample, "
            f"name the file {file.stem}.jaxexport"
        )
    batch_shape = jax.export.symbolic_shape("batch")
    arguments = [_get_observation_shapes(policy, batch_shape)]
    initial_carry = policy.initial_memory()
    act: Callable[..., PyTree] = policy.act
    if initial_carry:
        row, _ = ravel_pytree(initial_carry["actor"])
        arguments.append(jax.ShapeDtypeStruct((*batch_shape, row.size), row.dtype))
        arguments.append(jax.ShapeDtypeStruct(batch_shape, bool))
        act = _create_flat_step(policy)
    if not deterministic:
        arguments.append(jax.eval_shape(jax.random.key, 0))

    def call(obs: PyTree, *rest: jax.Array) -> PyTree:
        if like is not None:
            arrays = flatten_with_names(obs)
            obs = jax.tree.map_with_path(lambda path, _: arrays.get(format_leaf_path(path)), like)
        return act(obs, *rest)

    with use_highest_precision():
        content = (_serialize_onnx if is_onnx else _serialize_jax_export)(call, *arguments)
    write_atomically(file, content)


def _serialize_jax_export(call: Callable[..., PyTree], *arguments: PyTree) -> bytes:
    return bytes(jax.export.export(jax.jit(call), platforms=PLATFORMS)(*arguments).serialize())


def _serialize_onnx(call: Callable[..., PyTree], obs: PyTree, *state: PyTree) -> bytes:
    """`state` is empty, or the shapes of the memory and of `episode_start`."""
    from purejaxppo.runtime.onnx_export.converter import convert_to_onnx

    structure = jax.tree.structure((obs, *state))
    inputs = flatten_with_names({"obs": obs})
    inputs.update(zip(("memory", "episode_start"), state, strict=False))
    return convert_to_onnx(
        lambda *arrays: call(*jax.tree.unflatten(structure, arrays)),
        inputs,
        ["action", "next_memory"] if state else ["action"],
    )


def _check_suffix(file: Path) -> None:
    suffix = file.suffix.lower()
    if suffix == ".safetensors":
        raise ValueError(
            f"{file} is named like a saved run, which an export would overwrite; "
            f"name it {file.stem}.jaxexport"
        )
    # A suffix without letters, as in "policy-1.2", names no format.
    if suffix not in SUFFIXES and any(map(str.isalpha, suffix)):
        raise ValueError(
            f"export writes ONNX or the jax.export format, not {suffix}; name the file "
            f"{file.stem}.onnx or {file.stem}.jaxexport (jax.export's suffixes: "
            f"{', '.join(SUFFIXES)}, or none)"
        )


def _get_observation_shapes(policy: Policy, batch_shape: Sequence[object]) -> PyTree:
    """The shapes of what the actor reads: one array, or nested dicts of them."""
    architecture = policy.architecture
    specs = [*architecture.get_input_specs("actor"), *filter(None, [architecture.mask])]
    shapes = {
        spec.name: jax.ShapeDtypeStruct(
            (*batch_shape, *spec.shape), jnp.uint8 if spec.uint8_max else _INPUT_TYPES[spec.kind]
        )
        for spec in specs
    }
    return shapes[""] if "" in shapes else unflatten_dict(shapes, sep="/")


def _create_flat_step(policy: Policy) -> Callable[..., tuple[jax.Array, jax.Array]]:
    """`policy.step` with the actor's memory as one array, which a caller can create from zeros."""
    _, unravel = ravel_pytree(policy.initial_carry["actor"])

    def step(
        obs: PyTree, rows: jax.Array, episode_start: jax.Array, rng: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        memory = policy.initial_memory(rows.shape[:1])
        memory["actor"] = jax.vmap(unravel)(rows)
        action, memory = policy.step(memory, obs, rng, episode_start=episode_start)
        return action, jax.vmap(lambda carry: ravel_pytree(carry)[0])(memory["actor"])

    return step
