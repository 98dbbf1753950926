"""Writes docs/api.md from the docstrings: python scripts/api_reference.py"""

import argparse
import importlib
import inspect
import re
import textwrap
import typing
from collections.abc import Iterator
from fractions import Fraction
from functools import cache
from pathlib import Path
from typing import Any

import dali_mix as dm
from dali_mix.cli import build_parser
from dali_mix.core import process
from dali_mix.engine.base_loader import BaseLoader

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
NAMESPACES = {
    "detection": "dali_mix.detection",
    "dali.fn": "dm.fn",
    "nn": "dm.nn",
    "search": "dm.search",
    "recipes": "dm.recipes",
    "timm": "dali_mix.timm",
    "hf": "dali_mix.hf",
}
# Each name goes to the section with the longest match for the module that defines it.
SECTIONS = {
    "Loading": ("", "methods.view."),
    "Data sets": ("data.", "errors."),
    "Crops": ("methods.crops.",),
    "Pixel ops": ("methods.",),
    "Geometry": ("methods.geometry.",),
    "Masks": ("methods.erasing.", "methods.grids."),
    "Mixes": ("methods.mixing.",),
    "Choices and schedules": ("methods.one_of.", "methods.schedules."),
    "Detection": ("detection.",),
    "Segmentation": ("segmentation.",),
    "DALI pipelines": ("dali.",),
    "Training": ("nn.",),
    "Policy search": ("search.",),
    "Recipes": ("recipes.",),
    "timm": ("timm.",),
    "Hugging Face": ("hf.",),
}
INTRODUCTION = """\
# API reference

Made from the docstrings by `python scripts/api_reference.py`. `dm` is `import dali_mix as dm`.
Each method's `p` is the chance that it applies: a number, or a schedule such as `dm.Ramp`.
"""
_PROCESS_TITLE = "Process-wide settings"
_WIDTH = 100
# The base classes that are not public have mostly the loader's hooks. These are for users.
_INHERITED_FOR_USERS = ("split", "write_index")
_ONLY_FOR_THE_LOADER = {
    "__init__",
    "check_fields",
    "check_sizes",
    "has_room",
    "is_shared",
    "masks_of",
    "moves_parts",
    "operator_options",
    "origin",
    "over",
    "paths_of",
    "pipeline_threads",
    "reads_rows",
    "resolved",
    "sees_overhang",
}


@cache
def public_objects() -> dict[str, Any]:
    """Each public class and function, once, under the shortest name that reaches it."""
    found = {f"dm.{name}": getattr(dm, name) for name in dm.__all__} | {"BaseLoader": BaseLoader}
    for namespace, prefix in NAMESPACES.items():
        module = importlib.import_module(f"dali_mix.{namespace}")
        for name in module.__all__:
            if (value := getattr(module, name)) not in found.values():
                found[f"{prefix}.{name}"] = value
    return {
        name: value
        for name, value in found.items()
        if inspect.isclass(value) or inspect.isfunction(value)
    }


def section_of(value: Any) -> str:
    module = value.__module__.removeprefix("dali_mix.") + "."
    matches = ((start, title) for title, starts in SECTIONS.items() for start in starts)
    return max((len(start), title) for start, title in matches if module.startswith(start))[1]


def own_docstring(value: Any) -> str:
    """Neither inherited nor the signature that a dataclass or a named tuple makes up."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


def _parameters(value: Any) -> str:
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(value).parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    text = str(inspect.Signature(parameters))
    return re.sub(r"\d+\.\d{12,}", lambda m: str(Fraction(m[0]).limit_denominator()), text)


def _signature(name: str, value: Any) -> str:
    if inspect.isclass(value) and (
        issubclass(value, Exception) or typing.Protocol in value.__bases__
    ):
        return ""
    lines = textwrap.wrap(
        name + _parameters(value), _WIDTH, subsequent_indent="    ", break_on_hyphens=False
    )
    return "\n".join(["```py", *lines, "```"])


def _escaped(text: str) -> str:
    """What Markdown would read as markup, outside code."""
    return re.sub(
        r"(?m)(^    .*|```[\s\S]*?```|`[^`]*`)|([<*])", lambda m: m[1] or f"\\{m[2]}", text
    )


def _argument_list(block: re.Match[str]) -> str:
    entries = re.split(r"\n(?=\S)", textwrap.dedent(block[1]).strip())
    lines = []
    for entry in entries:
        names, _, text = " ".join(entry.split()).partition(": ")
        lines.append(f"- {', '.join(f'`{name}`' for name in names.split(', '))}: {text}\n")
    return "".join(lines)


def markdown(docstring: str) -> str:
    """A docstring is Markdown already, but for its `Args:` block."""
    return _escaped(re.sub(r"(?m)^Args:\n((?:    .*\n?)+)", _argument_list, docstring)).strip()


def _link(name: str, text: str | None = None) -> str:
    anchor = name.replace(".", "").replace(" ", "-").lower()
    return f"[{text or f'`{name}`'}](#{anchor})"


def _list_item(term: str, text: str) -> str:
    """Further paragraphs, lists and tables are indented, so that they stay within the item."""
    return f"- {term}: {textwrap.indent(text, '  ').lstrip()}" if text else f"- {term}"


def _member(name: str, member: Any) -> str | None:
    """None unless it is a property or a documented method."""
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    if not inspect.isfunction(function) or not function.__module__.startswith("dali_mix."):
        return None
    text = markdown(own_docstring(function))
    described = text or isinstance(member, property) or name == "load_state_dict"
    if not described or name in _ONLY_FOR_THE_LOADER or re.match("_[^_]", name):
        return None
    call = "" if isinstance(member, property) else _parameters(function)
    return _list_item(f"`.{name}{call}`", text)


def _inherited_members(owner: type) -> Iterator[str | None]:
    """Each is described once: with a public base class, or with the first class that has it."""
    classes = {value: name for name, value in public_objects().items() if inspect.isclass(value)}
    if base := next((base for base in owner.__mro__[1:] if base in classes), None):
        yield f"- Those of {_link(classes[base])}."
        return
    for name in _INHERITED_FOR_USERS:
        if name not in vars(owner) and (member := getattr(owner, name, None)):
            first = next(other for other in classes if getattr(other, name, None) is member)
            if first is owner:
                yield _member(name, member)
            else:
                yield f"- `.{name}{_parameters(member)}`: as for {_link(classes[first])}."


def _members(owner: type) -> str:
    own = (_member(name, member) for name, member in vars(owner).items())
    return "\n".join(filter(None, [*own, *_inherited_members(owner)]))


def entry(name: str, value: Any) -> str:
    members = _members(value) if inspect.isclass(value) else ""
    parts = [f"### `{name}`", _signature(name, value), markdown(own_docstring(value))]
    return "\n\n".join(filter(None, [*parts, members and "Members:", members]))


def _usage(action: argparse.Action) -> str:
    """Such as `--classes NAME...`. argparse's own form varies with Python's version."""
    choices = action.choices and "{" + ",".join(map(str, action.choices)) + "}"
    name = action.metavar or choices or action.dest.upper()
    forms = {0: "", None: "{}", "?": "[{}]", "*": "[{}...]", "+": "{}..."}
    values = " ".join(name) if isinstance(name, tuple) else forms[action.nargs].format(name)
    return f"{', '.join(action.option_strings)} {values}".strip()


def _options(actions: list[argparse.Action]) -> str:
    return "\n".join(
        _list_item(f"`{_usage(action)}`", _escaped((action.help or "") % vars(action)))
        for action in actions
        if action.dest not in ("help", "traceback")
    )


def command_entries() -> dict[str, str]:
    """By heading. A group of options that several commands share is described once."""
    parser = build_parser()
    (commands,) = (action.choices for action in parser._actions if action.dest == "command")
    entries, homes = {"dali-mix": [markdown(parser.description)]}, {}
    for name, command in commands.items():
        heading = f"dali-mix {name}"
        positionals, options, *groups = command._action_groups
        usage = " ".join([heading, *map(_usage, positionals._group_actions), "[OPTIONS]"])
        parts = entries[heading] = [f"Usage: `{usage}`", markdown(command.description)]
        parts.append(_options([*positionals._group_actions, *options._group_actions]))
        for group in groups:
            title = f"**{group.title[0].upper()}{group.title[1:]}**"
            if (home := homes.setdefault(group.title, heading)) == heading:
                parts += [title, markdown(group.description or ""), _options(group._group_actions)]
            else:
                parts.append(f"{title}: as for {_link(home)}.")
        parts.append(markdown(command.epilog or ""))
    return {
        heading: "\n\n".join(filter(None, [f"### `{heading}`", *parts]))
        for heading, parts in entries.items()
    }


def render() -> str:
    sections = {title: {} for title in SECTIONS} | {"Commands": command_entries()}
    for name, value in public_objects().items():
        sections[section_of(value)][name] = entry(name, value)
    contents, body = ["| Section | Names |", "|---|---|"], []
    for title in filter(sections.get, sections):
        links = (_link(name, re.split("[. ]", name)[-1]) for name in sections[title])
        contents.append(f"| {title} | {', '.join(links)} |")
        body += [f"## {title}", *sections[title].values()]
    contents.append(f"| {_link(_PROCESS_TITLE, _PROCESS_TITLE)} | |")
    body += [f"## {_PROCESS_TITLE}", markdown(own_docstring(process))]
    return "\n\n".join([INTRODUCTION.strip(), "\n".join(contents), *body]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
