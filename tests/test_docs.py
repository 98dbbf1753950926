"""Runs the manual's Python blocks, follows its links, and checks that it keeps up with the code."""

import json
import re
import shlex
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch
from PIL import Image

import dali_mix as dm
from dali_mix.cli import COMMANDS, build_parser
from dali_mix.cli.expressions import known_classes, parse
from scripts import api_reference, gallery
from tests.support import photograph

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
NO_TASK = {"accuracy", "api", "architecture", "benchmarks", "gallery", "performance"}
TASK_PAGES = [page for page in PAGES if page.stem not in NO_TASK]
CLASSES = 10
FENCE = re.compile(
    r"^(?P<skip> *<!-- not run -->\s*\n)?(?P<indent> *)```(?P<language>\w*)\n"
    r"(?P<code>.*?)^(?P=indent)```$",
    re.MULTILINE | re.DOTALL,
)


def python_blocks(text):
    """Each block that is to run, padded so that a traceback gives the page's line numbers."""
    for block in FENCE.finditer(text):
        if block["language"] == "python" and not block["skip"]:
            code = re.sub(f"(?m)^{block['indent']}", "", block["code"])
            yield "\n" * text.count("\n", 0, block.start("code")) + code


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"(?m)^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")))
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", page.read_text(encoding="utf-8")))
    for link in re.findall(r'(?:\]\(|\b(?:src|href)=")([^)"\s]+)', prose):
        if not re.match(r"\w+:", link):
            path, _, anchor = unquote(link).partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (
                anchor and target.suffix == ".md" and anchor not in anchors(target)
            ):
                yield link


def write_photograph(path, rng):
    height, width = rng.integers(48, 96, 2).tolist()
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(photograph(rng, height, width)).save(path)
    return height, width


def write_coco(root, rng):
    images, boxes = [], []
    for number in range(1, 41):
        name = f"{number:012}.jpg"
        height, width = write_photograph(root / "train2017" / name, rng)
        images.append({"id": number, "file_name": name, "height": height, "width": width})
        for _ in range(rng.integers(1, 4)):
            box = [*rng.integers(0, 20, 2).tolist(), *rng.integers(12, 28, 2).tolist()]
            entry = {"id": len(boxes) + 1, "image_id": number, "category_id": len(boxes) % 3 + 1}
            x, y, wide, high = box
            entry["segmentation"] = [[x, y, x + wide, y, x, y + high]]
            boxes.append(entry | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    categories = [{"id": n, "name": name} for n, name in enumerate(["person", "bicycle", "car"], 1)]
    content = {"info": {}, "images": images, "annotations": boxes, "categories": categories}
    (root / "annotations").mkdir()
    (root / "annotations" / "instances_train2017.json").write_text(json.dumps(content))


def write_class_masks(root, rng):
    (root / "masks").mkdir(parents=True)
    for number in range(16):
        size = write_photograph(root / "images" / f"{number}.jpg", rng)
        Image.fromarray(rng.integers(3, size=size, dtype="u1")).save(root / f"masks/{number}.png")


@pytest.fixture
def readers_folder(tmp_path, rng, monkeypatch, device):
    """The working folder that the manual takes its reader to have."""
    for split, count in {"train": 300, "val": 20}.items():
        for number in range(count):
            folder = tmp_path / "imagenet" / split / f"n{number % CLASSES:02}"
            write_photograph(folder / f"{number}.jpg", rng)
    write_coco(tmp_path / "coco", rng)
    write_class_masks(tmp_path / "ade", rng)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")


def page_name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.usefixtures("readers_folder")
@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(python_blocks(page.read_text(encoding="utf-8")))],
    ids=page_name,
)
def test_code_runs(page):
    torch.manual_seed(0)
    names = {"__name__": "__main__"}
    try:
        for code in python_blocks(page.read_text(encoding="utf-8")):
            exec(compile(code, page, "exec"), names)
    finally:
        names.clear()  # frees the page's loaders and their threads


@pytest.mark.parametrize("page", TASK_PAGES, ids=page_name)
def test_a_task_page_starts_with_a_program_that_runs(page):
    opening = page.read_text(encoding="utf-8").partition("\n## ")[0]
    assert any(python_blocks(opening))


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=page_name)
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_blocks_are_found_at_their_lines():
    text = "```sh\nls\n```\n<!-- not run -->\n```python\na\n```\n- item\n  ```python\n  b\n  ```\n"
    assert list(python_blocks(text)) == ["\n" * 9 + "b\n"]


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `dm.fn` node\n[a](#the-dmfn-node) [b](page.md#gone) ![c](gone.png) `[d](code)` "
        "[e](https://example.com/x)"
    )
    assert list(broken_links(page)) == ["page.md#gone", "gone.png"]


def test_the_api_reference_is_up_to_date():
    current = api_reference.PAGE.read_text(encoding="utf-8") == api_reference.render()
    assert current, "run python scripts/api_reference.py"


def test_every_public_name_has_a_docstring():
    objects = api_reference.public_objects()
    assert [name for name in objects if not api_reference.own_docstring(objects[name])] == []


def test_docstrings_become_markdown():
    docstring = (
        "Takes *a* if a < `b < c`.\n\nArgs:\n    a, b: two\n        lines.\n    c: one: two.\n"
    )
    expected = "Takes \\*a\\* if a \\< `b < c`.\n\n- `a`, `b`: two lines.\n- `c`: one: two."
    assert api_reference.markdown(docstring) == expected


def test_tables_and_lists_in_docstrings_pass_through():
    text = "Kinds:\n\n| a | b |\n|---|---|\n| `*.tar` | 2 |\n\n- one\n  line\n\n```py\nf(*a)\n```"
    assert api_reference.markdown(text) == text


def test_inherited_members_are_described_once():
    assert "- Those of [`BaseLoader`](#baseloader)." in api_reference.entry("dm.Loader", dm.Loader)
    text = api_reference.entry("dm.ImageList", dm.ImageList)
    assert "- `.split(fraction, seed=0)`: as for [`dm.ImageArray`]" in text
    assert "fetch" not in text


def test_the_reference_has_every_option_of_every_command():
    entries = api_reference.command_entries()
    assert list(entries) == ["dali-mix", *(f"dali-mix {name}" for name in COMMANDS)]
    assert "- `-o, --output FILE`: " in entries["dali-mix preview"]
    assert "- `--value-range LOW HIGH`: " in entries["dali-mix preview"]
    assert "--value-range" not in entries["dali-mix check"]


def test_the_reference_lists_the_process_wide_settings():
    _, section = api_reference.render().split("\n## Process-wide settings\n")
    assert "DALI_MALLOC_POOL_THRESHOLD" in section


def test_the_gallery_shows_every_method_in_under_a_megabyte():
    pictures = gallery.pictures_on_page()
    shown = {type(item) for code in pictures.values() for item in parse(code)}
    without_picture = {dm.Apply, dm.Splits, dm.Ramp, dm.Cycle, dm.Until}
    assert set(known_classes().values()) - shown == without_picture
    files = set((ROOT / "docs" / "gallery").iterdir())
    assert files == {ROOT / "docs" / name for name in pictures}
    assert sum(file.stat().st_size for file in files) < 10**6


def test_the_manuals_commands_are_valid():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES).replace("\\\n", "")
    parser, lines = build_parser(), re.findall(r"(?m)^(?:\$ )?dali-mix (.*)", text)
    used = {parser.parse_args(shlex.split(line, comments=True)).command for line in lines}
    assert used == set(COMMANDS)
