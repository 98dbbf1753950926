"""Reads the label cells of a list file: as names, class numbers, lists of either, or rows."""

import re
from array import array

import numpy as np

from dali_mix.data.base import Classes, number_classes
from dali_mix.data.encoding import encode_labels, padded_sets

_NUMBER = re.compile(r"[-+]?\d+([.,]\d*)?([eE][-+]?\d+)?")
_WHOLE_NUMBER = re.compile(r"\+?(\d{1,9})(?:[.,]0{0,2})?")
_MISSING = {"NA", "N/A", "n/a", "#N/A", "NULL", "null", "NaN", "nan", "None", "-", "?"}


class RowCells:
    """A column for each class."""

    def __init__(self) -> None:
        self._values = array("f")

    def add(self, line: int, cells: list[str]) -> None:
        truth = {"true": "1", "false": "0"}
        for cell in cells:
            number = truth.get(cell.lower(), cell)
            value = float(number.replace(",", ".")) if _NUMBER.fullmatch(number) else -1
            if not 0 <= value <= 1:
                raise ValueError(f"expected labels from 0 to 1 in line {line}, got {cell!r}")
            self._values.append(value)

    def encoded(self, count: int, classes: Classes | None) -> tuple[np.ndarray, Classes]:
        return encode_labels(np.array(self._values).reshape(count, -1), count, classes)


class ClassCells:
    """One column, with one class in each cell or, given a `separator`, any number."""

    def __init__(self, separator: str | None) -> None:
        self._separator = separator
        self._distinct: dict[str, int] = {}
        self._first_lines: list[int] = []
        self._members, self._counts = array("i"), array("i")

    def add(self, line: int, cells: list[str]) -> None:
        if self._separator is not None:
            cells = [part.strip() for part in cells[0].split(self._separator) if part.strip()]
            self._counts.append(len(cells))
        elif not cells[0] or "\n" in cells[0]:
            raise ValueError(f"expected a label in line {line}, got {cells[0]!r:.200}")
        for cell in cells:
            self._members.append(self._distinct.setdefault(cell, len(self._distinct)))
            if len(self._distinct) > len(self._first_lines):
                self._first_lines.append(line)

    def encoded(self, count: int, classes: Classes | None) -> tuple[np.ndarray, Classes]:
        values = self._values(None if classes is None else number_classes(classes))
        numbers, classes = encode_labels(values, len(values), classes)
        members = numbers[np.array(self._members)]
        if self._separator is None:
            return members, classes
        return padded_sets(members, np.array(self._counts)), classes

    def _values(self, known: dict[str, int] | None) -> list[str] | list[int]:
        texts = list(self._distinct)
        if known is not None and all(text in known for text in texts):
            return texts
        named_by_numbers = known is not None and all(name.isdecimal() for name in known)
        if all(map(_NUMBER.fullmatch, texts)) and not named_by_numbers:
            return [self._whole(text) for text in texts]
        spellings: dict[str, str] = {}
        for text in texts:
            where = f"{text!r} in line {self._first_lines[self._distinct[text]]}"
            if known is not None and text not in known:
                raise ValueError(f"expected one of the {len(known)} classes given, got {where}")
            if known is None and text in _MISSING:
                raise ValueError(f"expected a label, got {where}; if it is a class, pass classes=")
            if known is None and (other := spellings.setdefault(text.casefold(), text)) != text:
                raise ValueError(
                    f"expected one spelling of each class, got {other!r} and {where}; "
                    f"if they are two classes, pass classes="
                )
        return texts

    def _whole(self, text: str) -> int:
        if not (whole := _WHOLE_NUMBER.fullmatch(text)):
            raise ValueError(
                f"expected a class number or a name in line "
                f"{self._first_lines[self._distinct[text]]}, got {text!r}; "
                f"if it is a name, pass classes="
            )
        return int(whole[1])
