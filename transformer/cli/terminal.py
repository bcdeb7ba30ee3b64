"""Printing text that came from a user, a model or a file."""

import re

from rich.console import Console
from rich.text import Text

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Control characters are spelled out, so that they cannot drive the terminal."""
    return _CONTROL.sub(lambda match: repr(match[0])[1:-1], text)


def report(message: str, style: str = "dim") -> None:
    """On standard error, which leaves standard output to the result."""
    Console(stderr=True, soft_wrap=True).print(Text(printable(message), style))
