"""Rules for the package as a whole, read from its source."""

import ast
import re
import weakref
from pathlib import Path

import pytest
import torch.distributed as dist

import dali_mix as dm
from dali_mix.order import agreement

PACKAGE = Path(dm.__file__).parent
SOURCES = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
LAYERS = [
    {"errors"},
    {"core"},
    {"tables"},
    {"data", "order", "methods"},
    {"render"},
    {"decode"},
    {"engine"},
    {"detection", "augment"},
    {"segmentation"},
    {"loader", "recipes", "dali", "nn"},
    {"timm", "hf", "trainer"},
    {"search"},
    {"__init__"},
    {"cli"},
    {"__main__"},
]
LEVELS = {name: level for level, names in enumerate(LAYERS) for name in names}


def imported_parts(source):
    for node in ast.walk(ast.parse(source)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        for package, _, rest in (name.partition(".") for name in names):
            if package == "dali_mix":
                part = rest.split(".")[0]
                yield part if part in LEVELS else "__init__"


def test_imports_run_one_way():
    backwards = [
        f"{name} imports {part}"
        for name, source in SOURCES.items()
        for part in imported_parts(source)
        if part != (own := re.split(r"[/.]", name)[0]) and LEVELS[part] >= LEVELS[own]
    ]
    assert not backwards


@pytest.mark.parametrize(
    "change",
    [
        r"os\.environ(\.setdefault|\.update|\[[^]]*\] =)|putenv",
        r"register_at_fork",
        r"filterwarnings|simplefilter",
        r"MAX_IMAGE_PIXELS|LOAD_TRUNCATED_IMAGES",
        r"random\.(set_?state|seed)\(",
        r"malloc_trim|mprotect",
    ],
)
def test_one_file_changes_the_whole_process(change):
    assert [name for name in SOURCES if re.search(change, SOURCES[name])] == ["core/process.py"]


def test_no_private_attribute_of_another_library_is_used_without_a_test_below():
    nodes = [node for source in SOURCES.values() for node in ast.walk(ast.parse(source))]
    used = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    ours = {"_asdict", "_replace", "_fields", "_make"}
    for node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store | type(None)):
            ours.add(getattr(node, "attr", None) or getattr(node, "id", None))
        if isinstance(node, ast.FunctionDef):
            ours.add(node.name)
    private = {name for name in used - ours if re.match(r"_[^_]", name)}
    # Lightning's, which test_lightning.py resumes through.
    private -= {"_combined_loader", "_combined_loader_states_to_load", "_data_fetcher", "_mode"}
    assert private == {"_pipes", "_get_default_store", "_get_sequence_number_for_group"}


def test_dali_lists_the_pipelines_that_it_stops_at_exit():
    from nvidia.dali import Pipeline, types

    with Pipeline(1, 1, None) as pipeline:
        pipeline.set_outputs(types.Constant([1], device="cpu"))
    pipeline.build()
    assert isinstance(pipeline._pipes, set)
    assert weakref.ref(pipeline) in pipeline._pipes


def test_torch_gives_the_default_process_groups_store_and_counts_its_collectives():
    store = dist.HashStore()
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    try:
        keys = store.num_keys()
        agreement._store().set("key", "value")
        assert store.num_keys() == keys + 1
        collectives = agreement._collectives_so_far()
        dist.barrier()
        assert agreement._collectives_so_far() > collectives
    finally:
        dist.destroy_process_group()
