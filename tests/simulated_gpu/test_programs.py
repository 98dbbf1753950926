"""Whole programs on the simulated GPU."""

import re
import shutil
from pathlib import Path

import pytest
import torch
from nvidia.dali.plugin.pytorch import DALIGenericIterator
from PIL import Image

import dali_mix as dm
from dali_mix.cli import main
from dali_mix.decode import trial_program
from dali_mix.decode.trial import FEATURES
from dali_mix.trainer import write_shapes
from tests.pipelines import fed_pipeline, random_batches
from tests.simulated_gpu import runs
from tests.simulated_gpu.dali import TensorListGpu
from tests.simulated_gpu.machine import simulated_gpu
from tests.simulated_gpu.tensors import CUDA
from tests.support import photograph, small_loader

README = Path(__file__).parents[2] / "README.md"


def readme_loss(device):
    """The last loss of the README's example, on imagenet/ in the working folder."""
    code = re.search(r"(?s)```python\n(.*?)```", README.read_text(encoding="utf-8"))[1]
    torch.manual_seed(0)
    names = {}
    exec(code, names)
    with names["train"]:
        assert names["images"].device == device
    return names["loss"].item()


def test_the_readmes_example(tmp_path, rng, monkeypatch):
    for number in range(32):
        path = tmp_path / "imagenet" / "train" / "ab"[number % 2] / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photograph(rng, *rng.integers(60, 120, 2))).save(path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    expected = readme_loss(torch.device("cpu"))
    with simulated_gpu(1):
        assert readme_loss(CUDA) == pytest.approx(expected, rel=0.01)  # DALI resizes there


def test_the_demo(tmp_path, capsys):
    def printed(*options):
        arguments = ["demo", str(tmp_path), "--epochs=2", "--size=16", "--batch-size=16", *options]
        assert main(arguments) == 0
        out, err = capsys.readouterr()
        return out, float(re.findall(r"loss ([\d.]+)", err)[-1])

    write_shapes(tmp_path, train=8, val=2)
    _, expected = printed("--device=cpu")
    with simulated_gpu(1):
        report, loss = printed()
    assert re.search(r"(?s)on cuda:0.*Accuracy on 12 unseen images", report)
    assert loss == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("decoder", [runs.BY_KERNEL, runs.BY_DALI], ids=["kernel", "dali"])
def test_bad_and_odd_files(data, tmp_path, decoder):
    folder = shutil.copytree(data.photos, tmp_path / "photos")
    first, second, third, *_ = sorted(folder.rglob("*.jpg"))
    first.write_bytes(first.read_bytes()[:200])
    Image.open(second).save(second, "GIF")
    Image.open(third).convert("L").save(third, "PNG")
    runs.files(data._replace(photos=folder), 1, on_error="skip", decoder=decoder)


def test_dali_may_scatter_a_resized_batch(data, monkeypatch):
    monkeypatch.setattr(TensorListGpu, "is_dense_tensor", lambda _: False)
    runs.files_resized_by_dali(data, 0)


def test_an_array_over_the_budget_stays_on_the_host(data):
    def uploads(**options):
        return [name for name, _ in runs.array(data, 0, **options).calls].count("copy")

    # In place of one upload of the whole, one for each of the 8 batches.
    assert uploads(cache=dm.Cache("gpu", budget=1000)) == uploads() - 1 + 8


def test_no_dlpack_view_is_made(data, rng, monkeypatch):
    with simulated_gpu(), pytest.raises(AssertionError, match="DLPack"):
        next(DALIGenericIterator(fed_pipeline(random_batches(rng), CUDA), ["images", "labels"]))
    monkeypatch.delattr(torch, "from_dlpack")  # labels in pinned memory would synchronise too
    runs.iterator(data, 0)
    runs.files_resized_by_dali(data, 0)


def test_leaving_epochs_and_closing_early(data):
    def batches(device):
        options = {"crop": runs.CROP, "cache": dm.Cache("ram", 1 << 20), "device": device}
        with small_loader(data.photos, 6, **options) as loader:
            return [runs.trained_on([next(iter(loader))], loader.device) for _ in range(3)]

    expected = batches("cpu")
    with simulated_gpu():
        runs.assert_same(batches("cuda"), expected)


def test_evaluation_in_inference_mode_is_gathered(data):
    def means(device):
        options = {"train": False, "crop": dm.CenterCrop(16), "device": device}
        with small_loader(data.array, 5, **options) as loader, torch.inference_mode():
            gathered = loader.gather(torch.cat([images.amax((1, 2)) for images, _ in loader]))
            assert gathered.device == loader.device
            return gathered.cpu()

    expected = means("cpu")
    with simulated_gpu():
        assert torch.equal(means("cuda"), expected)


def test_a_cache_stops_growing_on_a_full_gpu(data):
    options = {"crop": runs.CROP, "cache": "gpu", "device": "cuda"}
    expected = runs.two_epochs(small_loader(data.photos, 6, crop=runs.CROP))
    with simulated_gpu():
        model = torch.empty(50 << 20, dtype=torch.uint8, device="cuda")
        with small_loader(data.photos, 6, **options) as loader:
            runs.assert_same(runs.trained_on([*loader, *loader], CUDA), expected)
            assert loader.stats()["cache_bytes"] == 0
        del model


@pytest.mark.parametrize(
    "options",
    [{"labels_device": "cpu"}, {"rows": True}, {"targets": "pair"}, {"label_smoothing": 0.1}],
    ids=str,
)
def test_augments_labels(data, options):
    runs.augment(data, 0, **options)


def test_the_decoders_trial_runs():
    with simulated_gpu() as gpu:
        for feature in FEATURES:
            trial_program.try_feature(feature, CUDA, 3)
        assert gpu.peak_blocks["dali"]
