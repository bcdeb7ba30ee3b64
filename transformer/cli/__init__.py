"""The `tritonformer` command."""

import sys

import typer

from .attend import attend
from .chat import chat
from .check import check
from .fill import fill
from .generate import generate
from .terminal import report
from .tune import tune

app = typer.Typer(
    help="Check and tune the Triton kernels, and run checkpoints on them.", no_args_is_help=True, add_completion=False
)
for command in (check, tune, generate, chat, fill, attend):
    app.command()(command)


def main() -> None:
    try:
        app()
    except (ValueError, OSError) as error:  # bad input; any other error is a fault, and keeps its traceback
        report(f"error: {error}", "red")
        sys.exit(1)
