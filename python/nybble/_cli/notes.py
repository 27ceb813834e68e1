"""Tells the user of something that is no error."""

import sys

from nybble._text import printable


def print_note(text: str) -> None:
    print(f"nybble: note: {printable(text)}", file=sys.stderr)
