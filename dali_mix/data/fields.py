"""The user's own data for each sample, as columns of one type: numbers, arrays or text."""

import os
from array import array
from collections.abc import Callable, Iterable, Mapping, Set
from itertools import accumulate, islice
from numbers import Real
from typing import Any

import numpy as np
import torch

from dali_mix.core.samples import Field

FieldTypes = Mapping[str, Any]
"""For some fields, `str`, `int`, `float`, `bool` or a NumPy dtype."""
Where = Callable[[int], str]
"""Says where a user finds an entry of a column."""
TEXT = np.dtype(str)
_RESERVED = ("index", "path", "partner", "lam")
_CHUNK = 1 << 16
_ABSOLUTE_ROUNDING, _RELATIVE_ROUNDING = 1e-3, 1e-6


def at_position(place: int) -> str:
    return f"at position {place}"


class Texts:
    """Millions of strings in two flat buffers, with no Python object for each."""

    def __init__(self, texts: Iterable[str]) -> None:
        self._bytes, ends, texts = bytearray(), array("q", [0]), iter(texts)
        while chunk := [text.encode("utf-8", "surrogatepass") for text in islice(texts, _CHUNK)]:
            ends.extend(accumulate(map(len, chunk), initial=ends.pop()))
            self._bytes += b"".join(chunk)
        self._offsets = np.array(ends)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, indices: np.ndarray) -> list[str]:
        spans = map(slice, self._offsets[indices].tolist(), self._offsets[indices + 1].tolist())
        return [self._bytes[span].decode("utf-8", "surrogatepass") for span in spans]


type FieldColumn = np.ndarray | Texts


def type_of(column: FieldColumn) -> np.dtype:
    """The dtype of one sample's entry, with its shape."""
    return TEXT if isinstance(column, Texts) else np.dtype((column.dtype, column.shape[1:]))


def describe_type(kind: np.dtype) -> str:
    return "text" if kind == TEXT else f"{kind.base}{list(kind.shape) or ''}"


def check_field_names(names: Iterable[Any], types: FieldTypes | None) -> None:
    names = list(names)
    for name in names:
        if not isinstance(name, str) or name in _RESERVED:
            raise ValueError(
                f"expected a field's name to be a string other than {', '.join(_RESERVED)}, "
                f"which every loader has, got {name!r}; a dict in fields= gives it another"
            )
    if unknown := [name for name in types or () if name not in names]:
        raise ValueError(f"expected field_types to name some of {names}, got {unknown[0]!r}")


def field_sources(fields: Any, types: FieldTypes | None) -> dict[str, Any]:
    """For each field, the column or key that it is read from. A list's items stand for both."""
    if not isinstance(fields, Mapping):
        names = [] if fields is None else [fields] if isinstance(fields, str | int) else fields
        fields = {name: name for name in names}
    check_field_names(fields, types)
    return dict(fields)


def as_columns(
    fields: Any, count: int, types: FieldTypes | None, where: Where = at_position
) -> dict[str, FieldColumn]:
    """From a dict or a DataFrame."""
    fields = {} if fields is None else fields
    if not hasattr(fields, "keys"):
        raise ValueError(f"expected fields to be a dict of names and values, got {fields!r:.80}")
    check_field_names(fields.keys(), types)
    return {
        name: as_column(name, column, count, (types or {}).get(name), where)
        for name, column in fields.items()
    }


def as_column(
    name: str, column: Any, count: int, kind: Any = None, where: Where = at_position
) -> FieldColumn:
    """A field in the stated `kind`, or else in the type that the whole column has."""
    what, dtype = f"the field {name!r}", stated_type(name, kind)
    if isinstance(column, Texts):
        return column
    entries = entries_of(column, count, what)
    if isinstance(entries, np.ndarray) and entries.dtype.kind in "OUT":
        entries = entries.tolist()
    has_text = isinstance(entries, list) and any(map(_is_text, set(map(type, entries))))
    if has_text if dtype is None else dtype == TEXT:
        return Texts(_texts(what, entries, dtype is not None, where))
    numbers = _numbers(what, entries, where)
    if dtype is None:
        return numbers.astype(_fitting_type(what, numbers), copy=False)
    return _cast(what, numbers, dtype, where)


def in_type(name: str, entries: list[Any], kind: np.dtype, stated: bool, where: Where) -> Field:
    """One batch of a field whose type is settled: `stated` by the user, or found from a few."""
    rounded = kind.base == np.float32 and not stated
    try:
        column = as_column(name, entries, len(entries), float if rounded else kind.base, where)
    except ValueError as error:
        raise ValueError(
            f"{error} (the field is {describe_type(kind)}: see field_types=)"
        ) from None
    if isinstance(column, Texts):
        return column[np.arange(len(column))]
    if column.shape[1:] != kind.shape:
        raise ValueError(
            f"expected one shape throughout the field {name!r}, got {kind.shape} at first and "
            f"{column.shape[1:]} {where(0)}"
        )
    if rounded and (lost := _lost_in_float32(column)).any():
        _refuse(f"float32 to hold the field {name!r} (field_types= widens it)", column, lost, where)
    return column.astype(kind.base, copy=False)


def as_values(values: Any, count: int, where: Where = at_position) -> np.ndarray:
    """Regression targets, as float32 of shape (N,) or (N, D)."""
    numbers = _numbers("values", entries_of(values, count, "values"), where)
    if numbers.ndim > 2 or 0 in numbers.shape[1:]:
        raise ValueError(f"expected values of shape (N,) or (N, D), got {numbers.shape}")
    return _cast("values", numbers, np.dtype(np.float32), where)


def stated_type(name: str, kind: Any) -> np.dtype | None:
    if kind is None:
        return None
    try:
        if (dtype := np.dtype(str(kind)[6:] if isinstance(kind, torch.dtype) else kind)) == TEXT:
            return TEXT
        torch.from_numpy(np.empty(0, dtype))
    except TypeError:
        raise ValueError(
            f"expected field_types[{name!r}] to be str, int, float, bool or a dtype that NumPy "
            f"and torch both have, got {kind!r}"
        ) from None
    return dtype


def entries_of(column: Any, count: int, what: str) -> np.ndarray | list[Any]:
    """One entry for each image, from a list, an array, a tensor or a pandas Series."""
    if isinstance(column, torch.Tensor):
        column = _from_torch(column)
    unordered = isinstance(column, str | bytes | Mapping | Set)
    if unordered or not isinstance(column, Iterable) or getattr(column, "ndim", 1) == 0:
        raise ValueError(f"expected a list of {count} {_entries(what)}, got a {_name(column)}")
    entries = np.asarray(column) if hasattr(column, "__array__") else list(column)
    if len(entries) != count:
        raise ValueError(
            f"expected {count} {_entries(what)}, one for each image, got {len(entries)}"
        )
    return entries


def plain(entry: Any) -> Any:
    """Python's own numbers and lists in place of NumPy's and torch's."""
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    if not isinstance(entry, list | tuple):
        return entry
    return list(entry) if set(map(type, entry)) <= {int, float} else list(map(plain, entry))


def _entries(what: str) -> str:
    return what if what.endswith("s") else f"entries in {what}"


def _name(thing: object) -> str:
    return type(thing).__name__


def _from_torch(tensor: torch.Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def _is_text(kind: type) -> bool:
    return issubclass(kind, str | os.PathLike)


def _texts(what: str, entries: Any, stated: bool, where: Where) -> Iterable[str]:
    for place, entry in enumerate(entries):
        if type(entry) is str:
            yield entry
        elif isinstance(entry, str | os.PathLike):
            yield os.fspath(entry)
        elif stated and isinstance(number := plain(entry), Real) and number == number:
            yield str(number)
        else:
            raise ValueError(
                f"expected text throughout {what}, got {entry!r:.80} {where(place)}; a missing "
                f'text is "", and field_types= with str takes numbers for text'
            )


def _numbers(what: str, entries: np.ndarray | list[Any], where: Where) -> np.ndarray:
    """A finite array, in whatever dtype the entries have."""
    if isinstance(entries, np.ndarray) and entries.dtype.kind == "O":
        entries = entries.tolist()
    numbers = entries if isinstance(entries, np.ndarray) else _stacked(what, entries, where)
    if numbers.dtype.kind not in "biuf":
        raise ValueError(f"expected numbers in {what}, got {numbers.dtype}")
    if numbers.size and not np.isfinite([numbers.min(), numbers.max()]).all():
        _refuse(f"finite numbers in {what}", numbers, ~np.isfinite(numbers), where)
    return numbers


def _stacked(what: str, entries: list[Any], where: Where) -> np.ndarray:
    kinds = set(map(type, entries))
    if kinds == {int}:  # NumPy would turn those beyond 64 bits into floats
        numbers = np.array(entries, np.int64 if max(map(abs, entries)) < 2**63 else object)
    elif kinds <= {bool, int, float}:
        numbers = np.array(entries)
    else:
        arrays = [_one_array(what, entry, place, where) for place, entry in enumerate(entries)]
        for place, each in enumerate(arrays):
            if each.shape != arrays[0].shape:
                raise ValueError(
                    f"expected one shape throughout {what}, got {arrays[0].shape} {where(0)} "
                    f"and {each.shape} {where(place)}"
                )
        numbers = np.array(arrays)
    if numbers.dtype.kind == "O":
        raise _too_large(what)
    return numbers


def _one_array(what: str, entry: Any, place: int, where: Where) -> np.ndarray:
    if isinstance(entry, torch.Tensor):
        return _from_torch(entry)
    try:
        numbers = np.asarray(entry)
        numbers = np.array(plain(entry)) if numbers.dtype.kind == "O" else numbers
        if numbers.dtype.kind in "biuf":
            return numbers
    except (ValueError, TypeError, RuntimeError):  # ragged, or tensors that NumPy cannot read
        pass
    raise ValueError(
        f"expected a number or a regular array of numbers in {what}, "
        f"got {entry!r:.80} {where(place)}"
    )


def _too_large(what: str) -> ValueError:
    return ValueError(
        f"expected integers that fit in int64 in {what}, got larger ones; "
        f"field_types= with str keeps them as text"
    )


def _fitting_type(what: str, numbers: np.ndarray) -> np.dtype:
    kind, size = numbers.dtype.kind, numbers.dtype.itemsize
    if kind == "f":
        return np.dtype(np.float64 if size > 4 and _lost_in_float32(numbers).any() else np.float32)
    if kind == "u" and size > 1:  # for which torch has few operations
        if numbers.max(initial=0) >= 2**63:
            raise _too_large(what)
        return np.dtype(np.int64)
    return numbers.dtype.newbyteorder("=")


def _lost_in_float32(numbers: np.ndarray) -> np.ndarray:
    """Where rounding loses more than noise: the end of a timestamp, an id or a price."""
    with np.errstate(over="ignore"):
        errors = np.abs(numbers - numbers.astype(np.float32))
    allowed = np.minimum(np.abs(numbers) * _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING)
    return np.asarray(errors > allowed)


def _cast(what: str, numbers: np.ndarray, dtype: np.dtype, where: Where) -> np.ndarray:
    if numbers.dtype == dtype:
        return numbers
    with np.errstate(all="ignore"):
        cast = numbers.astype(dtype)
    lost = ~np.isfinite(cast) if dtype.kind == "f" else cast != numbers
    if lost.any():
        _refuse(f"numbers that fit in {dtype} in {what}", numbers, lost, where)
    return cast


def _refuse(expected: str, numbers: np.ndarray, wrong: np.ndarray, where: Where) -> None:
    first = np.unravel_index(wrong.argmax(), wrong.shape)
    raise ValueError(f"expected {expected}, got {numbers[first]} {where(int(first[0]))}")
