"""Process-wide settings for the commands: CPU devices and the compilation cache."""

import contextlib
import os
import sys
import warnings
from pathlib import Path

import platformdirs

import purejaxppo as ppo

try:  # the codec of JAX's cache entries
    from compression.zstd import ZstdError as CodecError
    from compression.zstd import decompress
except ImportError:
    from zlib import decompress  # type: ignore[assignment]
    from zlib import error as CodecError  # type: ignore[assignment]

MAX_CACHE_BYTES = 256 * 2**20


def configure_jax() -> None:
    """Call `tune_cpu` and enable the cache. The user's own JAX settings take precedence."""
    import jax

    with contextlib.suppress(RuntimeError):  # called from a program that has already started JAX
        ppo.tune_cpu()
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", platformdirs.user_cache_dir("purejaxppo"))
        if "JAX_COMPILATION_CACHE_MAX_SIZE" not in os.environ:
            jax.config.update("jax_compilation_cache_max_size", MAX_CACHE_BYTES)
    # By default JAX keeps only what took a second to compile, and most programs here take less.
    if "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS" not in os.environ:
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    _repair_cache_on_read_error(Path(jax.config.values["jax_compilation_cache_dir"]))


def _repair_cache_on_read_error(directory: Path) -> None:
    """JAX warns of a corrupt entry and compiles again, but never overwrites an existing file."""
    show_warning = warnings.showwarning

    def handle_warning(*args: object) -> None:
        if not isinstance(sys.exception(), CodecError):
            return show_warning(*args)  # type: ignore[arg-type]
        for entry in directory.glob("*-cache"):
            with contextlib.suppress(OSError):
                try:
                    decompress(entry.read_bytes())
                except CodecError:
                    entry.unlink()

    warnings.showwarning = handle_warning  # type: ignore[assignment]
