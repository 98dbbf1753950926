"""Reads a list file's rows, and keeps the cells of the columns that are wanted."""

import json
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import chain, islice

from dali_mix.data.cells import folded
from dali_mix.data.fields import Where
from dali_mix.data.formats import has_image_extension
from dali_mix.data.list_layout import (
    ID_NAMES,
    ROW_NUMBER_NAMES,
    LayoutFinder,
    cells_at,
    named_places,
    usual_places,
)
from dali_mix.data.list_rows import Row
from dali_mix.data.resolve import PathResolver
from dali_mix.data.rows import Column, Wanted, as_list, layout_notes, listing, simplified
from dali_mix.data.split_names import is_split_name, names_split_column, splits_in
from dali_mix.errors import NoLabelsError

_LINES_TO_FIND_THE_TABLE = 200
_CHUNK = 256  # few enough rows that the garbage collector does not keep looking at them
_MAX_ROWS_THAT_MAY_ALL_DIFFER = 4
_ID = re.compile(r"[^\s\d/]*[\d/]\S*")


def _in_line(lines: Sequence[int], place: int) -> str:
    return f"in line {lines[place]}"


def _lines(file: str, encoding: str | None) -> Iterator[str]:
    with open(file, "rb") as start:
        encoding = encoding or json.detect_encoding(start.read(4))  # UTF-8, -16 or -32
    try:
        with open(file, encoding=encoding, newline="") as lines:
            yield from lines
    except UnicodeError as error:
        raise ValueError(
            f'expected {encoding} text (encoding= names another, such as "cp1252"), but {error}'
        ) from None


class ListFile:
    """Once `paths` has run to its end, `cells` has the wanted columns and `notes` is whole."""

    def __init__(
        self,
        file: str,
        root: str,
        wanted: Wanted,
        encoding: str | None,
        split: str | int | Sequence[str | int] | None,
        spaced_labels: bool,
    ) -> None:
        """`spaced_labels` says that a label may hold spaces."""
        lines = _lines(file, encoding)
        head = list(islice(lines, _LINES_TO_FIND_THE_TABLE))
        self.file, self._lines, self._resolve = file, chain(head, lines), PathResolver(root)
        self._finder = LayoutFinder(self._resolve, wanted, spaced_labels)
        self._layout = layout = self._finder.find(head)
        self._has_extensions = any(
            map(has_image_extension, cells_at(layout.some_rows, layout.path))
        )
        self.decimal_comma = layout.splitter.separator == ";"

        values = [self._place(column, "values=") for column in as_list(wanted.values)]
        fields = [self._place(column, "fields=") for column in wanted.fields.values()]
        self._is_guess, self._splits = False, [folded(str(name)) for name in as_list(split)]
        self.labels: list[int] = []
        if wanted.labeled and wanted.values is None:
            self.labels = self._label_places(wanted.label, fields)
        if layout.path in (*self.labels, *values):
            raise ValueError(
                f"expected targets in a column other than the paths', got "
                f"{self._name(layout.path)!r} for both (label= gives its name or position)"
            )
        self._cells: dict[int, list[str]] = {n: [] for n in (*self.labels, *values, *fields)}
        self._split_place = self._find_split_place(bool(self.labels or values))
        self._splits_seen: dict[str, None] = {}
        self._numbers = array("I")
        self.where: Where = partial(_in_line, self._numbers)
        chosen = {
            "images": [layout.path],
            "labels": self.labels,
            "values": values,
            "fields": fields,
        }
        chosen["the split"] = as_list(self._split_place) if self._splits else []
        names = {role: list(map(self._name, places)) for role, places in chosen.items()}
        self.notes = layout_notes(names, list(map(self._name, range(layout.width))))
        if layout.titles:
            titles = [layout.splitter.separator.join(cells) for _, cells in layout.titles]
            self.notes.append(f"taken for titles: {listing(titles)}")
        if layout.header:
            self.notes.append(f"line {layout.first_line - 1} is the header")
        self._counts = dict.fromkeys(["comments", "repeated headers", "rows of other splits"], 0)

    def _name(self, place: int) -> Column:
        return self._layout.header[place] if self._layout.header else place

    def _place(self, column: Column, argument: str) -> int:
        places = named_places(self._layout.header, column) if isinstance(column, str) else [column]
        if len(places) != 1 or places[0] not in range(self._layout.width):
            raise ValueError(
                f"expected one column {column!r} for {argument}, got {self._layout.summary}"
            )
        return places[0]

    def _holds_splits(self, place: int) -> bool:
        cells = cells_at(self._layout.some_rows, place)
        own = [cell for cell in cells if cell != self._name(place)]
        is_named = names_split_column(str(self._name(place)))
        return is_named or 2 * sum(map(is_split_name, own)) > len(own)

    def _label_places(
        self, given: Column | Sequence[Column] | None, fields: list[int]
    ) -> list[int]:
        if given is not None:
            if not (places := [self._place(column, "label=") for column in as_list(given)]):
                raise ValueError("expected label= to name some columns, got an empty list")
            return places
        layout = self._layout
        others = [place for place in range(layout.width) if place != layout.path]
        if not (places := usual_places("label", layout.header, others)):
            self._is_guess = True
            places = [
                place
                for place in others
                if place not in fields
                and simplified(self._name(place)) not in ID_NAMES | ROW_NUMBER_NAMES
                and not any(map(has_image_extension, cells_at(layout.some_rows, place)))
            ]
            if len(places) > 1 or self._splits:
                places = [place for place in places if not self._holds_splits(place)]
        if not places and fields:
            return []  # images with captions, say
        if len(places) != 1:
            raise (ValueError if places else NoLabelsError)(
                f"expected one label column (label= gives names or positions; labeled=False "
                f"reads none), got {layout.summary}"
            )
        return places

    def _find_split_place(self, has_targets: bool) -> int | None:
        used = [self._layout.path, *(self.labels if self._splits else self._cells)]
        places = [n for n in range(self._layout.width) if n not in used and self._holds_splits(n)]
        places = [n for n in places if simplified(self._name(n)) == "split"] or places
        if self._splits and len(places) != 1:
            raise ValueError(
                f"expected one column of splits, such as train and val, for split=, "
                f"got {self._layout.summary}"
            )
        return places[0] if places and (self._splits or has_targets) else None

    def paths(self) -> Iterator[str]:
        return chain.from_iterable(self._chunks())

    def _chunks(self) -> Iterator[Sequence[str]]:
        layout, changed = self._layout, 0
        rows, labels = layout.splitter.rows(self._lines), dict[str, str]()
        while chunk := list(islice(rows, _CHUNK)):
            if not (
                chunk := self._of_split(chunk if self._are_plain(chunk) else self._sifted(chunk))
            ):
                continue
            numbers, cells = zip(*chunk, strict=True)
            columns = list(zip(*cells, strict=True))
            self._numbers.extend(numbers)
            for place, kept in self._cells.items():
                column = columns[place]  # a class's name is kept once, however many rows have it
                kept += map(labels.setdefault, column, column) if place in self.labels else column
            paths = self._resolve.all(columns[layout.path])
            changed += sum(map(str.__ne__, paths, columns[layout.path]))
            yield paths
        self._check_splits()
        self.notes += [
            f"left out {count:,} {what}" for what, count in self._counts.items() if count
        ]
        if changed:
            self.notes.append(f"{changed:,} paths were completed or moved to below the root")

    def _are_plain(self, rows: list[Row]) -> bool:
        """Whether `_sifted` would keep them all as they are. This check is several times faster."""
        layout, (numbers, cells) = self._layout, zip(*rows, strict=True)
        return (
            numbers[0] >= layout.first_line
            and set(map(len, cells)) == {layout.width}
            and all(has_image_extension(row[layout.path]) for row in cells)
            and "\n" not in "".join(chain.from_iterable(cells))
        )

    def _sifted(self, rows: Iterable[Row]) -> list[Row]:
        layout, kept = self._layout, []
        for line, cells in rows:
            is_marked = cells[0][:1] in "#`" and self._finder.is_comment(cells)
            if is_marked and not self._has_id(cells):
                self._counts["comments"] += 1
            elif line < layout.first_line and not is_marked:
                continue
            elif cells == layout.header_as_read:
                self._counts["repeated headers"] += 1
            else:
                cells += [""] * (layout.width - len(cells))
                self._check_row(line, cells)
                kept.append((line, cells))
        return kept

    def _has_id(self, cells: list[str]) -> bool:
        """Whether it is a sample whose first cell is a colour or a hashtag, say."""
        is_whole = len(cells) == self._layout.width and cells[0] != "#"
        return is_whole and self._finder.is_image(cells[self._layout.path])

    def _check_row(self, line: int, cells: list[str]) -> None:
        width, separator = self._layout.width, self._layout.splitter.separator
        if len(cells) > width:
            several = ', or pass label_separator=" " for several classes' * (separator == " ")
            raise ValueError(
                f"expected {width} cells in line {line}, got {len(cells)}: {cells!r:.200}; "
                f"quote the cells that hold a {separator!r}{several}"
            )
        if "\n" in "".join(cells):  # a stray quote swallows the rows that follow it
            later = "\n".join(cell.partition("\n")[2] for cell in cells).replace(separator, "\n")
            is_path = has_image_extension if self._has_extensions else self._finder.is_image
            if any(map(is_path, map(str.strip, later.splitlines()))):
                raise ValueError(f"expected a closing quote before line {line}, got {cells!r:.200}")
        path = cells[self._layout.path]
        # The loader names or skips an id whose image is missing, but "Total" is no id.
        may_be_missing = not self._has_extensions and _ID.fullmatch(path)
        if not (may_be_missing or self._finder.is_image(path)):
            raise ValueError(f"expected an image's path in line {line}, got {cells!r:.200}")

    def _of_split(self, rows: list[Row]) -> list[Row]:
        if (place := self._split_place) is None:
            return rows
        self._splits_seen |= (seen := dict.fromkeys(cells[place] for _, cells in rows))
        wanted = {name for name in seen if not self._splits or folded(name) in self._splits}
        kept = [row for row in rows if row[1][place] in wanted]
        self._counts["rows of other splits"] += len(rows) - len(kept)
        return kept

    def _check_splits(self) -> None:
        seen = self._splits_seen
        if unknown := set(self._splits) - set(map(folded, seen)):
            raise ValueError(f"expected split= to be one of {listing(seen)}, got {min(unknown)!r}")
        if not self._splits and len({splits_in(name) or folded(name) for name in seen if name}) > 1:
            assert self._split_place is not None
            raise ValueError(
                f"expected the rows of one split, got {listing(seen)} in the column "
                f"{self._name(self._split_place)!r}; split= picks one, or joins a list of them"
            )

    def cells(self, column: Column) -> list[str]:
        return self._cells[self._place(column, "")]

    def check_guessed_labels(self) -> None:
        """A column that was taken only because no other is left must look like labels."""
        cells = self._cells[self.labels[0]]
        distinct = dict.fromkeys(cells)
        all_differ = _MAX_ROWS_THAT_MAY_ALL_DIFFER < len(cells) == len(distinct)
        if self._is_guess and (
            all_differ or (len(distinct) > 1 and all(map(is_split_name, distinct)))
        ):
            name = self._name(self.labels[0])
            raise ValueError(
                f"expected a column of labels, got only one whose values "
                f"{'all differ' if all_differ else 'are splits'}: {listing(distinct, 3)}; pass "
                f"label={name!r} if they are classes, values= if they are regression targets, or "
                f"labeled=False"
            )
