import numpy as np
import pytest

import dali_mix as dm
from tests.detection.painted import write_coco, write_painted
from tests.support import photograph


@pytest.fixture(scope="session")
def painted(tmp_path_factory):
    return write_painted(tmp_path_factory.mktemp("painted"))


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """Six made-up photographs of mixed sizes, with two boxes each."""
    rng = np.random.default_rng(2)
    pictures = [photograph(rng, *rng.integers(50, 90, 2)) for _ in range(6)]
    boxes = [[(1, 5, 8, 30, 40), (2, 20, 25, 48, 45)]] * 6
    return dm.CocoDetection(*write_coco(tmp_path_factory.mktemp("boxed"), pictures, boxes))


@pytest.fixture(scope="session")
def coco_sample(real_data):
    return real_data("coco-sample/images"), real_data("coco-sample/instances.json")
