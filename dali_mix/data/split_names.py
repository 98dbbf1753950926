"""Recognises the names that people give to training, validation and test data."""

import re

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SPLIT = re.compile(
    r"(?:(?P<train>train|training|trainval)|(?P<val>val|valid|validation|validate|eval|evaluation)"
    r"|(?P<test>test|testing))(?:set|data|dataset|images|imgs)?"
)


def words_in(name: str) -> list[str]:
    return [word.lower() for word in _WORD.findall(name)]


def splits_in(name: str) -> frozenset[str]:
    """Those of "train", "val" and "test" that a name mentions, as in `seg_train` or `TestSet`."""
    found = map(_SPLIT.fullmatch, words_in(name))
    return frozenset(str(match.lastgroup) for match in found if match)


def is_split_name(name: str) -> bool:
    """Such as `train` or `PublicTest`, but not a path or a sentence."""
    return name.replace("_", "").isalpha() and bool(splits_in(name))


def names_split_column(name: str) -> bool:
    """`split` or `partition`, or a flag such as fastai's `is_valid`."""
    words = words_in(name)
    return words in (["split"], ["partition"]) or (words[:1] == ["is"] and bool(splits_in(name)))
