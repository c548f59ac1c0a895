"""The `purejaxppo` command. JAX is imported only after the arguments have been parsed."""

import sys
from collections.abc import Sequence

from purejaxppo.cli.arguments import parse_arguments
from purejaxppo.cli.startup import configure_jax
from purejaxppo.cli.values import UsageError


def main(args: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        args: The command's name and arguments; `sys.argv[1:]` by default. With `--traceback`,
            an error is raised instead of printed.

    Returns:
        The exit status: 0 on success, 2 for a usage error, 130 after Ctrl-C, and otherwise 1.
    """
    args = sys.argv[1:] if args is None else args
    try:
        name, options = parse_arguments([arg for arg in args if arg != "--traceback"])
        configure_jax()
        from purejaxppo.cli import commands

        getattr(commands, f"run_{name}")(options)
    except SystemExit as exit:  # help was shown, or SIGTERM ended a run
        return exit.code if isinstance(exit.code, int) else 0
    except KeyboardInterrupt as error:
        _print_error(str(error) or "interrupted")
        return 130
    except Exception as error:
        if "--traceback" in args:
            raise
        _print_error(str(error) or type(error).__name__)
        return 2 if isinstance(error, UsageError) else 1
    return 0


def _print_error(message: str) -> None:
    print("purejaxppo:", *message.split(), file=sys.stderr)
