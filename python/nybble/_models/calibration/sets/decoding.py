"""A file of UTF-8, or of UTF-16 with its byte-order mark, with any kind of line ends."""

import io
from collections.abc import Iterator
from pathlib import Path

import webencodings

_PIECE_BYTES = 1 << 20


class TextFile:
    """Reads each byte once, so the file may be a pipe."""

    def __init__(self, path: Path, file: io.BufferedIOBase) -> None:
        self.path, self._file = path, file
        self.first_bytes = file.read(_PIECE_BYTES)
        self.start, _ = webencodings.decode(self.first_bytes, "utf-8", errors="replace")
        """The text of those bytes, by which to tell what the file holds."""

    def pieces(self, most_bytes: int) -> Iterator[str]:
        """The whole text, with each line end as a line feed."""
        decoder, line_ends = (
            webencodings.IncrementalDecoder("utf-8", "strict"),
            io.IncrementalNewlineDecoder(None, True),
        )
        data, done, line, size = self.first_bytes, 0, 1, self.path.stat().st_size
        while True:
            if max(size, done + len(data)) > most_bytes:
                raise ValueError(f"{self.path} is larger than {most_bytes >> 20} MiB, the limit for such a file")
            try:
                text = line_ends.decode(decoder.decode(data, not data), not data)
            except UnicodeDecodeError as error:
                line += error.object.count(b"\n", 0, error.start)
                raise ValueError(
                    f"{self.path} is not {error.encoding.upper()} text near byte {done + error.start}, in line {line}: "
                    f"{error.reason}; save it as UTF-8"
                ) from None
            if "\0" in text:
                raise ValueError(
                    f"{self.path} has null bytes, as binary files and UTF-16 without its mark do; save it as UTF-8"
                )
            yield text
            if not data:
                return
            done, line, data = done + len(data), line + text.count("\n"), self._file.read(_PIECE_BYTES)
