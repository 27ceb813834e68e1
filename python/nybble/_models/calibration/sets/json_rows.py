"""Reads JSON Lines, a JSON array, or values of several lines that follow one another, a row at a time."""

import json
import re
from collections.abc import Iterator
from itertools import islice

from nybble._models.calibration.sets.choice import Choice
from nybble._models.calibration.sets.decoding import TextFile
from nybble._models.calibration.sets.documents import Document, document_of
from nybble._models.conversion import limits

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff]*")
"""Joining files with `cat` leaves their byte-order marks between rows."""
_OPENING = re.compile(r'\s*(\[\s*)?(?=\{\s*")')
_OBJECT_IN_A_LINE = re.compile(r'\s*\{\s*".*\},?\s*')
_LINES_TO_JUDGE_BY = 16


def starts_set(start: str) -> bool:
    """Whether a text is rows of JSON, as opposed to prose or code that starts with a brace.

    It is if most of its first lines are objects, even if one is broken, or if an object is followed only by others.
    """
    lines = list(islice(filter(str.strip, start.replace("\r", "\n").split("\n")), _LINES_TO_JUDGE_BY))
    if 2 * sum(bool(_OBJECT_IN_A_LINE.fullmatch(line)) for line in lines) > len(lines):
        return True
    if not (opening := _OPENING.match(start)):
        return False
    try:
        _, end = json.JSONDecoder().raw_decode(start, opening.end())
    except (ValueError, RecursionError) as error:
        return len(lines) == 1 and _is_cut_off(error)
    return bool(re.match(r"\s*(,\s*\{|\]\s*\Z)" if opening[1] else r"\s*(\{|\Z)", start[end:]))


def read(file: TextFile, choice: Choice) -> list[Document]:
    chosen: dict[int, Document] = {}
    run = gap = choice.run
    for index, (row, line, is_in_array) in enumerate(islice(_Rows(file), None if choice.spread else choice.most_rows)):
        if index == limits.SET_ROWS:
            raise ValueError(f"{file.path} has more than {limits.SET_ROWS} rows, the limit; take a part of it")
        if index % run == 0 and gap != (gap := choice.gap(index + 1)):
            chosen = {number: document for number, document in chosen.items() if number % gap < run}
        if index % gap < run:
            place = f"{file.path}, row {index + 1} (line {line})" if is_in_array else f"{file.path}, line {line}"
            if document := document_of(row, place):
                chosen[index] = document
    return list(chosen.values())


def _is_cut_off(error: Exception) -> bool:
    """Whether the text ended inside a value. A string cannot go past its line, so only the end leaves one open."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or error.pos == len(error.doc)


class _Rows:
    """Yields each row, its first line, and whether the file is an array. Memory holds twice the longest row allowed."""

    def __init__(self, file: TextFile) -> None:
        self._path, self._pieces, self._decoder = file.path, file.pieces(limits.SET_BYTES), json.JSONDecoder()
        self._text, self._position, self._line, self._is_all_read = "", 0, 1, False

    def __iter__(self) -> Iterator[tuple[object, int, bool]]:
        if is_array := self._next_character() == "[":
            self._position += 1
        while self._next_character() not in ("", "]" if is_array else ""):
            line = self._line
            yield self._value(), line, is_array
        if not is_array:
            return
        if not self._next_character():
            raise self._error("the file ends before its array does; it may be incomplete")
        self._position += 1
        if self._next_character():
            raise self._error("more follows the array; expected one array of rows, or an object on each line")

    def _next_character(self) -> str:
        """Goes to the next row, and reads so far ahead that the text holds all of it. Gives "" at the file's end."""
        while True:
            between = _BETWEEN_ROWS.match(self._text, self._position)
            self._go_to(between.end() if between else self._position)
            if self._is_all_read or len(self._text) - self._position > limits.ROW_CHARACTERS:
                return self._text[self._position : self._position + 1]
            pieces, self._position, self._is_all_read = [self._text[self._position :]], 0, True
            for piece in self._pieces:
                pieces.append(piece)
                if sum(map(len, pieces)) > 2 * limits.ROW_CHARACTERS:
                    self._is_all_read = False
                    break
            self._text = "".join(pieces)

    def _value(self) -> object:
        try:
            value, end = self._decoder.raw_decode(self._text, self._position)
        except json.JSONDecodeError as error:
            end = len(self._text) if _is_cut_off(error) else error.pos
            if end - self._position <= limits.ROW_CHARACTERS:
                raise self._error(f"the row is not valid JSON: {self._cause(error)}") from None
        except (ValueError, RecursionError) as error:
            raise self._error(f"the row cannot be read: {error}") from None
        if end - self._position > limits.ROW_CHARACTERS:
            raise self._error(f"the row is longer than {limits.ROW_CHARACTERS} characters, the limit")
        self._go_to(end)
        return value

    def _cause(self, error: json.JSONDecodeError) -> str:
        if _is_cut_off(error):
            return "the file ends within it"
        line = self._line + self._text.count("\n", self._position, error.pos)
        found = self._text[error.pos : error.pos + 20]
        return f"{error.msg.removesuffix(' at')} at {found!r}{f' in line {line}' * (line > self._line)}"

    def _go_to(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _error(self, cause: str) -> ValueError:
        return ValueError(f"{self._path}, line {self._line}: {cause}")
