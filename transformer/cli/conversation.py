"""From messages to tokens, through a checkpoint's chat template."""

import json
import re
import subprocess
import sys
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from ..families.origin import SPECIAL_TOKENS

Messages = list[dict[str, str]]

TEMPLATE_SECONDS = 10
_MOST_ADDED = 2**20  # characters that a template may add to twice its messages' own
_RENDERER = Path(__file__).with_name("render_template.py")


def render(notes: Mapping[str, Any], messages: Messages) -> str:
    variables = {name: notes[name] for name in SPECIAL_TOKENS if name in notes}
    variables |= {"messages": messages, "add_generation_prompt": True, "tools": None, "documents": None}
    request = json.dumps([notes["chat_template"], variables]).encode()
    try:
        result = subprocess.run(
            [sys.executable, _RENDERER], input=request, capture_output=True, timeout=TEMPLATE_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise ValueError(f"the chat template did not finish within {TEMPLATE_SECONDS} seconds") from None
    if result.returncode:
        raise ValueError(f"the chat template failed: {result.stderr.decode(errors='replace').strip()}")
    if len(result.stdout) > 2 * len(request) + _MOST_ADDED:
        raise ValueError(f"the chat template made {len(result.stdout)} bytes out of {len(request)}")
    return result.stdout.decode()


def prompt_of(tokenizer: Tokenizer, notes: Mapping[str, Any], messages: Messages) -> list[int]:
    """A message that spells out a special token, such as the end of a turn, gets it as plain text."""
    special = [token.content for token in tokenizer.get_added_tokens_decoder().values() if token.special]
    pattern, mark = "|".join(map(re.escape, special)) or "(?!)", uuid.uuid4().hex
    marked = [each | {"content": re.sub(pattern, rf"{mark}\g<0>{mark}", each["content"])} for each in messages]
    ids: list[int] = []
    for index, piece in enumerate(render(notes, marked).split(mark)):
        tokenizer.encode_special_tokens = index % 2 == 1
        ids += tokenizer.encode(piece, add_special_tokens=False).ids
    return ids
