"""The code generator, by executing its PTX; and faults in it, which these checks must find."""

import jax
import jax.numpy as jnp
import kernel_cases
import numpy as np
import pytest
from jaxlib.mlir.dialects import arith
from simulated_gpu.compiler import requires_compiler
from simulated_gpu.ptx import KernelError
from simulated_gpu.targets import A100, H100, INSTRUCTION_SETS, use_target

from purejaxppo.kernels import verification
from purejaxppo.kernels.compiler import arithmetic, codegen, intrinsics
from purejaxppo.kernels.compiler.launch import launch_kernel

pytestmark = [requires_compiler, pytest.mark.simulator]


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_every_primitive_gives_the_result_of_xla(instruction_set):
    with use_target(INSTRUCTION_SETS[instruction_set], "simulator"):
        assert kernel_cases.find_wrong_results() == []


def test_a_wrong_operation_is_found(plant_fault):
    plant_fault(arithmetic, "_CONTRACTIBLE", arithmetic._CONTRACTIBLE | {"sub": arith.addf})
    with use_target(A100, "simulator"):
        assert kernel_cases.find_wrong_results()


def check_one_part(plant_fault, target, name):
    """Run the check at first use on one kernel."""
    part = verification._list_parts(target)[name]
    plant_fault(verification, "_list_parts", lambda _: {name: part})
    with use_target(target, "simulator"):
        return verification.find_disagreement(target)


def test_a_dropped_barrier_is_found(plant_fault):
    synchronize = codegen.KernelEmitter.synchronize

    def skip_warpgroup_barriers(self, eqn):
        if eqn.params["whole_block"] or eqn.params["for_wgmma"]:
            synchronize(self, eqn)

    plant_fault(codegen.KernelEmitter, "synchronize", skip_warpgroup_barriers)
    with pytest.raises(KernelError, match="race on a write of shared memory"):
        check_one_part(plant_fault, H100, "epochs")


def test_a_dropped_fence_is_found(plant_fault):
    emit_ptx = codegen.emit_ptx

    def emit_without_fence(code, *arguments, **options):
        return emit_ptx(code.replace("fence.proxy.async.shared::cta;", ""), *arguments, **options)

    plant_fault(codegen, "emit_ptx", emit_without_fence)
    with pytest.raises(KernelError, match="after the last proxy fence"):
        check_one_part(plant_fault, H100, "epochs")


def test_a_wrong_descriptor_is_found(plant_fault):
    describe = codegen._describe_matrix

    def describe_first_slice(register, address, step, contracts_rows):
        return describe(register, address, 0, contracts_rows)

    plant_fault(codegen, "_describe_matrix", describe_first_slice)
    assert "disagree with XLA" in check_one_part(plant_fault, H100, "epochs")


@pytest.mark.parametrize("name", ["sin", "cos", "log", "rem"])
def test_the_check_at_first_use_covers_the_functions_of_the_environments(plant_fault, name):
    operations = arithmetic._FLOAT_OPERATIONS | {name: lambda x, *_: x}
    plant_fault(arithmetic, "_FLOAT_OPERATIONS", operations)
    assert "disagree with XLA" in check_one_part(plant_fault, A100, "discrete rollout")


@pytest.mark.parametrize(
    ("offset", "size", "message"), [(4, 4, "out of bounds"), (2, 4, "misaligned")]
)
def test_a_bad_access_is_found(offset, size, message):
    def copy_vectors(source, target, _):
        index = 4 * intrinsics.get_thread_index()
        values = intrinsics.load_vectors(source, index, offset, size)
        intrinsics.store_vectors(target, index, 0, values)

    with pytest.raises(KernelError, match=message), use_target(A100, "simulator"):
        np.asarray(jax.jit(lambda x: launch_kernel(copy_vectors, x, x))(jnp.ones(512)))
