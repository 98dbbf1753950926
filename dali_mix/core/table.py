"""A frozen dataclass whose fields are the columns of one table.

A batch's boxes and placements are copied dozens of times, so these avoid `dataclasses.replace`
and fancy indexing, which take several times as long.
"""

from typing import Any, Self

import numpy as np


class Table:
    """Each field is an array with a row for each entry, or None. Tables share their arrays."""

    def with_columns(self, **columns: Any) -> Self:
        table = object.__new__(type(self))
        vars(table).update(vars(self), **columns)
        return table

    def __getitem__(self, which: np.ndarray) -> Self:
        """`which` holds row numbers, or a bool for each row."""
        rows = which.nonzero()[0] if which.dtype.kind == "b" else which
        if rows is not which and len(rows) == len(which):
            return self
        columns = vars(self).items()
        return self.with_columns(**{n: c.take(rows, 0) for n, c in columns if c is not None})

    def followed_by(self, others: Self) -> Self:
        """The rows of both, which have the same columns."""
        columns, more = vars(self).items(), vars(others)
        return self.with_columns(
            **{n: np.concatenate((c, more[n])) for n, c in columns if c is not None}
        )
