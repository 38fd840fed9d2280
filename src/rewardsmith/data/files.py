"""Opening one file as tables of records. The format is detected from content, then suffix."""

import codecs
import gzip
import io
import json
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile

from rewardsmith.data.records import (
    FENCE,
    MAX_RECORD_CHARACTERS,
    TOO_DEEP,
    TOO_LARGE,
    BadRow,
    RawRow,
    Table,
    row_records,
)
from rewardsmith.data.sheets import delimited_records, find_header, is_table_header, workbook_tables
from rewardsmith.errors import InputError

log = logging.getLogger(__name__)

SUFFIXES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", ".xlsx", ".txt"}
LOG_SUFFIXES = SUFFIXES - {".txt"} | {".eval", ".zst"}
_HEAD_BYTES = 8 << 20
_UNICODE = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_WINDOWS = ["cp1252", "cp1251", "cp932", "gb18030", "cp949"]
_ARROW_JSON = "extension<arrow.json>"
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')
_DOCUMENT_START = re.compile(r"\s*(\[\s*(\{|\"|\]\s*\Z)|\{[ \t]*\n)")
_DECODER = json.JSONDecoder(strict=False, parse_constant=lambda _: None)
_FILLER = re.compile(r"(?:[\s,\ufeff\x1a]|(?:`{3,}|~{3,})\w*)*")
_WRAPPERS = {"data", "rows", "records", "items", "examples", "instances", "pairs", "train"}


def suffix_of(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def file_tables(path: Path, mapping: Mapping[str, str], encoding: str | None) -> Iterator[Table]:
    """Each table's records must be consumed before the next table is requested."""
    with read_errors(path), ExitStack() as stack:
        file: Any = stack.enter_context(path.open("rb", buffering=_HEAD_BYTES))
        if file.peek().startswith(b"\x1f\x8b"):
            file = stack.enter_context(io.BufferedReader(gzip.GzipFile(fileobj=file), _HEAD_BYTES))
        for table in _tables(path, file, mapping, encoding):
            yield replace(table, records=_guarded(path, table))


def _guarded(path: Path, table: Table) -> Iterator[RawRow]:
    with read_errors(path):
        yield from table.records


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    # Arrow raises ValueError, and openpyxl raises the last two on an archive that isn't xlsx.
    except (OSError, EOFError, ValueError, zlib.error, BadZipFile, KeyError, SyntaxError) as error:
        cause = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise InputError(
            f"Can't read {path}: {cause}. If it is damaged, copy or save it again."
        ) from None


def _tables(
    path: Path, file: io.BufferedReader, mapping: Mapping[str, str], encoding: str | None
) -> Iterator[Table]:
    head, suffix, name = file.peek(), suffix_of(path), str(path)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{path} is a Git LFS pointer, not the data. Run: git lfs pull")
    if head.startswith(b"PAR1") or suffix == ".parquet":
        rows, padded = parquet_rows(file)
        yield Table(name, row_records(rows), padded=padded)
    elif head.startswith(b"PK\x03\x04"):
        yield from workbook_tables(name, file, mapping)
    else:
        encoding = _checked_encoding(encoding) if encoding else _detect_encoding(path, head)
        start = head[:100_000].decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")
        if start[:1000].count("\0") > 3:
            raise InputError(
                f"{path} isn't text, Parquet or xlsx. Save it as one of those or, if it is text, "
                "name its encoding with --encoding."
            )
        with io.TextIOWrapper(file, encoding, errors="surrogateescape") as text:
            yield _text_table(name, suffix, start, text, mapping)


def _checked_encoding(encoding: str) -> str:
    try:
        b"\0\0\0\0".decode(encoding)
    except LookupError:
        raise InputError(f"--encoding can't be '{encoding}'. Try utf-8 or cp1252.") from None
    return "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding


def _detect_encoding(path: Path, head: bytes) -> str:
    import chardet  # It is slow to import.

    # Given the whole file, chardet misreads all of it because of one stray byte, and overlooks
    # one line of Russian among many of English.
    lines = (line for line in io.BytesIO(head) if not line.isascii())
    sample = head if b"\0" in head else next(lines, b"")  # UTF-16 can't be cut at a newline byte.
    guess = chardet.detect(sample, include_encodings=_UNICODE + _WINDOWS)
    # A few accents fit any code page, and the Western one is by far the commonest.
    encoding = guess["encoding"] if guess["confidence"] > 0.08 else "Windows-1252"
    if encoding in (None, "ascii"):
        return "utf-8"
    if not encoding.lower().startswith("utf"):
        log.warning("%s isn't UTF-8. Reading it as %s; --encoding sets another.", path, encoding)
    return encoding


def _text_table(
    name: str, suffix: str, start: str, text: IO[str], mapping: Mapping[str, str]
) -> Table:
    unfenced = FENCE.sub("", start)
    if suffix in (".jsonl", ".ndjson", ".json") or _JSON_START.match(unfenced):
        if _DOCUMENT_START.match(unfenced):
            return Table(name, _document_records(name, text.read()))
        return Table(name, _line_records(text, _json_line))
    header = find_header(start, mapping)
    if suffix in (".csv", ".tsv") or (header.known > 1 and is_table_header(header, start)):
        return Table(name, delimited_records(name, _lines(text), header), typed=False)
    if header.known > 1:
        log.warning(
            "Line %d of %s could be a header, but the rest isn't shaped like a table, so each "
            "line is a prompt. If it is a table, give the file a name that ends in .csv.",
            header.index + 1,
            name,
        )
    return Table(name, _line_records(text, _prompt_line))


def _lines(text: IO[str]) -> Iterator[RawRow]:
    """The numbered lines. One that is over the size limit is never held in memory whole."""
    for number in count(1):
        if not (line := text.readline(MAX_RECORD_CHARACTERS + 1)):
            return
        yield f"line {number}", line if len(line) <= MAX_RECORD_CHARACTERS else BadRow(TOO_LARGE)
        while line and not line.endswith("\n"):
            line = text.readline(MAX_RECORD_CHARACTERS)


def _line_records(text: IO[str], parse: Callable[[str, str], Iterable[RawRow]]) -> Iterator[RawRow]:
    for where, line in _lines(text):
        if isinstance(line, BadRow):
            yield where, line
        elif not FENCE.match(line):
            yield from parse(where, line)


def _prompt_line(where: str, line: str) -> Iterable[RawRow]:
    prompt = line.strip("\ufeff\x1a").strip()
    return [(where, prompt)] if prompt else []


def _json_line(where: str, line: str) -> Iterable[RawRow]:
    text = line.strip().strip("\ufeff\x1a,")
    try:
        return unwrapped(where, _DECODER.decode(text)) if text else []
    except (RecursionError, ValueError) as error:
        return [(where, BadRow(_invalid(error)))]


def _document_records(name: str, text: str) -> Iterator[RawRow]:
    """Each top-level JSON value, or each item of a top-level array. A syntax error is fatal."""
    offset, line, counted, in_array, number = 0, 1, 0, False, 0
    while (offset := _FILLER.match(text, offset).end()) < len(text):  # type: ignore[union-attr]
        if text[offset] == "[]"[in_array]:
            offset, in_array = offset + 1, not in_array
            continue
        line, counted, number = line + text.count("\n", counted, offset), offset, number + 1
        where = f"line {line}, item {number}" if in_array else f"line {line}"
        try:
            value, offset = _DECODER.raw_decode(text, offset)
        except json.JSONDecodeError as error:
            raise InputError(f"{name}, line {error.lineno}: {_invalid(error)}") from None
        except (RecursionError, ValueError) as error:
            raise InputError(f"{name}, {where}: {_invalid(error)}") from None
        yield from [(where, value)] if in_array else unwrapped(where, value)
    if in_array:
        raise InputError(
            f"{name} ends before its array closes, so it was cut short. Copy it again."
        )


def _invalid(error: Exception) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if isinstance(error, json.JSONDecodeError):
        return f"This isn't valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
    return f"This isn't valid JSON ({error})."


def unwrapped(where: str, value: Any) -> Iterator[RawRow]:
    """The rows inside {"data": [...]}, or else the value itself."""
    may_wrap = isinstance(value, dict) and "prompt" not in value
    keys = _WRAPPERS.intersection(value) if may_wrap else ()
    rows = value[min(keys)] if len(keys) == 1 else None
    if rows and isinstance(rows, list) and isinstance(rows[0], dict) and "role" not in rows[0]:
        yield from ((f"{where}, item {number}", row) for number, row in enumerate(rows, 1))
    else:
        yield where, value


def parquet_rows(file: Path | IO[bytes]) -> tuple[Iterator[dict[str, Any]], bool]:
    """The rows, and whether their objects are padded with nulls."""
    from pyarrow.parquet import ParquetFile

    parquet = ParquetFile(file)
    # Where objects differ in their keys, Datasets may store them as JSON instead of padding them.
    json_columns = {f.name: f.type for f in parquet.schema_arrow if _ARROW_JSON in str(f.type)}
    rows = (
        row
        for batch in parquet.iter_batches(batch_size=1000, use_threads=False)
        for row in batch.to_pylist()
    )
    decoded = (
        row | {column: _from_json(row[column], kind) for column, kind in json_columns.items()}
        for row in rows
    )
    return decoded if json_columns else rows, not json_columns


def _from_json(value: Any, kind: Any) -> Any:
    """Parse the strings that the value's Arrow type marks as JSON."""
    if value is None or _ARROW_JSON not in str(kind):
        return value
    if isinstance(value, dict):
        return {key: _from_json(item, kind[key].type) for key, item in value.items()}
    if isinstance(value, list):
        return [_from_json(item, kind.value_type) for item in value]
    return json.loads(value)
