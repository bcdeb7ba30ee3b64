"""Renders a chat template, in a process of its own: JSON on standard input, the text on standard output.

Jinja's sandbox keeps a template from Python's objects and from files, but not from the clock or memory. So this runs as
a script, which imports neither torch nor this package, under limits on both.
"""

import json
import sys
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.ext import Extension
from jinja2.sandbox import ImmutableSandboxedEnvironment

MOST_BYTES = 2**30


class _Generation(Extension):
    """{% generation %} marks the answers for trainers. Here it is just its contents."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> Any:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def render(template: str, variables: dict[str, Any]) -> str:
    """With the settings, filters and functions that transformers gives a template."""
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _Generation]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return jinja.from_string(template).render(variables)


if __name__ == "__main__":
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    try:
        sys.stdout.buffer.write(render(*json.load(sys.stdin)).encode())
    except Exception as error:  # a template can raise anything
        sys.exit(f"{type(error).__name__}: {error}"[:500])
