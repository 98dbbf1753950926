import numpy as np
import pytest
from PIL import Image

import dali_mix as dm


def test_the_reward_repeats_and_feels_the_policy(tmp_path, rng, device):
    for name, level in {"dark": 60, "light": 195}.items():
        (tmp_path / "train" / name).mkdir(parents=True)
        for number in range(40):
            pixels = (level + rng.integers(-30, 30, (20, 24, 3))).astype(np.uint8)
            Image.fromarray(pixels).save(tmp_path / "train" / name / f"{number}.png")
    (tmp_path / "test" / "dark").mkdir(parents=True)
    (tmp_path / "test" / "dark" / "never read.png").touch()

    child = dm.search.ChildModel(tmp_path, size=16, epochs=25, device=device)
    inverting = dm.Policy([[("Invert", 1.0)]])
    assert child(None) > 0.9
    assert child(inverting) == child(inverting) < 0.1


def test_other_settings_and_too_few_images_are_errors(tmp_path, photo_folder, numbered_folder):
    dm.search.run(dm.search.ChildModel(photo_folder, size=16, epochs=1), tmp_path, 1)
    with pytest.raises(ValueError, match="expected reward's epochs=1 to resume it"):
        dm.search.run(dm.search.ChildModel(photo_folder, size=16, epochs=2), tmp_path, 2)
    with pytest.raises(ValueError, match="a class of 2 or more images"):
        dm.search.ChildModel(numbered_folder)
