"""Reads cells of text, from a list file or a shard, as labels, numbers or a field."""

import ast
import json
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any

import numpy as np

from dali_mix.data.classes import MAX_CLASSES, UNLABELED, Classes, number_classes
from dali_mix.data.encoding import class_count, encode_labels, padded_lists
from dali_mix.data.fields import TEXT, FieldColumn, Texts, Where, as_column, stated_type
from dali_mix.data.split_names import words_in

_NUMBER = re.compile(r"[-+]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)([eE][-+]?[0-9]+)?")
_INTEGER = re.compile(r"[-+]?[0-9]{1,30}")
_WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_PADDED = re.compile(r"0[0-9]+")
_SEVERAL_NUMBERS = re.compile(r"\d+( *[ ,;|] *\d+)+")
_LIST = re.compile(r"\[\s*(([-+.\d'\"]|np\.|(?i:true|false)\b).*)?\]", re.DOTALL)
_QUOTED = r"'(?:[^'\\]|\\.)*+'" + r'|"(?:[^"\\]|\\.)*+"'
_ITEM = re.compile(  # NumPy's scalars print as np.int64(1) and np.True_
    rf"(?:np\.(?:\w+\()?)?({_QUOTED}|True|False|-?\d[\d.]*+(?:e[-+]\d+)?)[_)]?(?:[\s,]++|(?=\]))"
)
_ITEMS = re.compile(rf"\[\s*(?:{_ITEM.pattern})*+\]")
_MISSING = {"NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "-", "?"}
_TRUTH = {"true": True, "false": False}
_TEXT_NAMES = re.compile(
    r"(\b(caption|text|txt|prompt|title|description|comment|sentence)s?|name)$"
)


def number_in(cell: str) -> int | float | None:
    """With a decimal point or a decimal comma."""
    text = cell if cell.isascii() else unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    if _INTEGER.fullmatch(text := text.strip()):
        return int(text)
    return float(text.replace(",", ".")) if _NUMBER.fullmatch(text) else None


def folded(text: str) -> str:
    """The same for all the ways in which people type one name."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def _list_in(cell: str) -> list[Any] | None:
    """A list as JSON, Python or NumPy prints it."""
    if not _LIST.fullmatch(cell):
        return None
    numbers = list(map(number_in, cell[1:-1].replace(",", " ").split()))
    if None not in numbers:
        return numbers
    with suppress(ValueError, RecursionError):
        return list(json.loads(cell if '"' in cell else cell.replace("'", '"')))
    with suppress(ValueError, SyntaxError):
        if _ITEMS.fullmatch(cell):
            return list(map(ast.literal_eval, _ITEM.findall(cell)))
    return None


def _entry_in(cell: str) -> Any:
    number = number_in(cell)
    return _TRUTH.get(cell.strip().lower(), _list_in(cell)) if number is None else number


def parse_numbers(
    what: str, cells: Sequence[str], where: Where, decimal_comma: bool = False
) -> Any:
    """Numbers, truth values or lists. `decimal_comma` says that the file may use one."""
    entries = {cell: _entry_in(cell) for cell in dict.fromkeys(cells)}
    for cell, entry in entries.items():
        if entry is None:
            raise ValueError(
                f"expected a plain number in {what}, got {cell!r:.80} {where(cells.index(cell))}"
            )
    fractions = [cell for cell, entry in entries.items() if type(entry) is float]
    commas = [cell for cell in fractions if "," in cell]
    points = [cell for cell in fractions if "." in cell]
    in_doubt = commas or (points if decimal_comma else [])
    if (commas and points) or (in_doubt and all(map(_WITH_THOUSANDS.fullmatch, in_doubt))):
        raise ValueError(
            f"expected numbers with one kind of decimal mark and no thousands mark in {what}, got "
            f"{in_doubt[0]!r} {where(cells.index(in_doubt[0]))}, which may have either"
        )
    return list(map(entries.__getitem__, cells))


def parse_field(
    name: str, texts: Texts, kind: Any, where: Where, decimal_comma: bool
) -> FieldColumn:
    """In the stated `kind`, or else as numbers if the cells are, and as text if they are not."""
    what, dtype = f"the field {name!r}", stated_type(name, kind)
    cells = texts[np.arange(len(texts))]
    if _is_text(name, cells) if dtype is None else dtype == TEXT:
        return texts
    try:
        return as_column(
            name, parse_numbers(what, cells, where, decimal_comma), len(cells), kind, where
        )
    except ValueError as error:
        raise ValueError(f"{error}; field_types={{{name!r}: str}} keeps it as text") from None


def _is_text(name: str, cells: Sequence[str]) -> bool:
    """Numbers with a few gaps or typing errors are not text: they are refused later."""
    if _TEXT_NAMES.search(" ".join(words_in(name))):
        return True
    filled = [cell for cell in cells if cell and cell not in _MISSING]
    sample = filled[:: max(len(filled) // 1000, 1)]
    numbers = sum(_entry_in(cell) is not None for cell in sample)
    return 2 * numbers <= len(sample) or any(map(_PADDED.fullmatch, filled))


def encode_label_rows(
    columns: Sequence[Sequence[str]], classes: Classes | None, where: Where
) -> tuple[np.ndarray, Classes]:
    """A column for each class."""
    rows = np.empty((len(columns[0]), len(columns)), np.float32)
    for place, cells in enumerate(columns):
        shares = {cell: _entry_in(cell) for cell in dict.fromkeys(cells)}
        for cell, share in shares.items():
            if not isinstance(share, int | float) or not 0 <= share <= 1:
                raise ValueError(
                    f"expected labels from 0 to 1 {where(cells.index(cell))}, got {cell!r:.80}"
                )
        rows[:, place] = list(map(shares.__getitem__, cells))
    return encode_labels(rows, len(rows), classes, where=where)


def encode_label_cells(
    cells: Sequence[str],
    classes: Classes | None,
    where: Where,
    separator: str | None = None,
    prefer_numbers: bool = False,
) -> tuple[np.ndarray, Classes]:
    """One class in each cell, a list in brackets, or several with a `separator` between them."""
    distinct, places = _factorized(cells)
    known = None if classes is None else number_classes(classes)

    def where_cell(place: int) -> str:
        return where(cells.index(distinct[place]))

    if all(map(_LIST.fullmatch, distinct)) and not (known and known.keys() >= set(distinct)):
        lists = list(map(_list_in, distinct))
        if None in lists:
            odd = lists.index(None)
            raise ValueError(
                f"expected a list of classes, got {distinct[odd]!r:.80} {where_cell(odd)}"
            )
        labels, classes = encode_labels(lists, len(lists), classes, where=where_cell)
    elif separator is not None:
        labels, classes = _encode_separated(distinct, separator, classes, where_cell)
    elif "" in distinct:
        raise ValueError(f"expected a label {where(cells.index(''))}, got an empty cell")
    elif distinct == [str(UNLABELED)] and distinct[0] not in (known or ()):
        labels, classes = encode_labels(None, 1, None)
    else:
        labels, classes = _ClassNames(distinct, classes, where_cell).encode(prefer_numbers)
    return labels[places], classes


def _factorized(texts: Iterable[str]) -> tuple[list[str], np.ndarray]:
    """The distinct texts, and each text's place among them."""
    distinct: dict[str, int] = defaultdict(count().__next__)
    places = np.fromiter(map(distinct.__getitem__, texts), np.int32)
    return list(distinct), places


def _encode_separated(
    cells: list[str], separator: str, classes: Classes | None, where: Where
) -> tuple[np.ndarray, Classes]:
    pieces, members = _factorized(chain.from_iterable(cell.split(separator) for cell in cells))
    owners = np.arange(len(cells)).repeat([cell.count(separator) + 1 for cell in cells])
    filled = np.array([bool(piece.strip()) for piece in pieces])
    texts, places = _factorized(filter(None, map(str.strip, pieces)))
    owners, members = owners[filled[members]], members[filled[members]]
    members, counts = (
        places[filled.cumsum()[members] - 1],
        np.bincount(owners, minlength=len(cells)),
    )
    shares = list(map(number_in, texts))
    are_names = classes is not None and number_classes(classes).keys() >= set(texts)
    if counts.max() > 1 and not are_names and all(s is not None and 0 <= s <= 1 for s in shares):
        flat = (shares[member] for member in members.tolist())  # rows, as lists of them would be
        lists = [list(islice(flat, length)) for length in counts.tolist()]
        return encode_labels(lists, len(lists), classes, where=where)
    names = _ClassNames(texts, classes, lambda n: where(int(owners[(members == n).argmax()])))
    numbers, classes = names.encode(prefer_numbers=False)
    return padded_lists(numbers[members], counts), classes


def _in_usual_spelling(texts: list[str], known: Mapping[str, int]) -> list[str]:
    """macOS writes é as two characters. The first of such equal spellings stands for all."""
    if "".join(every := [*known, *texts]).isascii():
        return texts
    usual = {unicodedata.normalize("NFC", text): text for text in reversed(every)}
    return [text if text in known else usual[unicodedata.normalize("NFC", text)] for text in texts]


class _ClassNames:
    """Decides whether texts are classes' names or their numbers, and refuses what is in doubt."""

    def __init__(self, texts: list[str], classes: Classes | None, where: Where) -> None:
        self._known = None if classes is None else number_classes(classes)
        self._texts = _in_usual_spelling(texts, self._known or {})
        self._classes, self._where = classes, where

    def encode(self, prefer_numbers: bool) -> tuple[np.ndarray, Classes]:
        labels = self._labels(prefer_numbers)
        return encode_labels(labels, len(labels), self._classes, where=self._where)

    def _labels(self, prefer_numbers: bool) -> list[str] | list[int]:
        texts, known, end = self._texts, self._known, class_count(self._known) or MAX_CLASSES
        if prefer_numbers and all(_INTEGER.fullmatch(t) and 0 <= int(t) < end for t in texts):
            return list(map(int, texts))
        if known is not None and all(text in known for text in texts):
            return texts
        numbers = [text for text in texts if number_in(text) is not None]
        named_by_numbers = known is not None and all(name.isdecimal() for name in known)
        if numbers == texts and not named_by_numbers:
            return list(map(self._whole, texts))
        if known is not None:
            unknown = next(text for text in texts if text not in known)
            raise ValueError(f"expected one of the {len(known)} classes, got {self._cite(unknown)}")
        spellings: dict[str, str] = {}
        for text in texts:
            if text in _MISSING or any(unicodedata.category(char) == "Cc" for char in text):
                raise self._doubt("a label", text)
            if _SEVERAL_NUMBERS.fullmatch(text):
                raise self._doubt("one class (label_separator= or brackets list several)", text)
            if numbers and number_in(text) is None:
                raise self._doubt("all names or all numbers", numbers[0], text)
            if (other := spellings.setdefault(folded(text), text)) != text:
                raise self._doubt("one spelling of each class", other, text)
        return texts

    def _whole(self, text: str) -> int:
        value = number_in(text) or 0
        # With a comma, 1,0 may be two classes.
        if (
            "," in text
            or not (0 <= value < MAX_CLASSES)
            or value % 1
            or _WITH_THOUSANDS.fullmatch(text)
        ):
            raise self._doubt(
                "a plain class number from 0 up (regression targets go in values=)", text
            )
        return int(value)

    def _cite(self, text: str) -> str:
        return f"{text!r:.80} {self._where(self._texts.index(text))}"

    def _doubt(self, expected: str, *texts: str) -> ValueError:
        return ValueError(
            f"expected {expected}, got {' and '.join(map(self._cite, texts))}; "
            f"if the file is right, list the names in classes="
        )
