"""nvImageCodec fixes the JPEG engines' count by a decoder's first batch, so that must be full."""

import pytest
from nvidia.dali import Pipeline

import dali_mix as dm
from tests.simulated_gpu.machine import simulated_gpu
from tests.support import small_loader, to_pixels


def decoded_lengths(data, **decoder):
    """What the decoder is given for a batch of 3 and then one of 8."""
    lengths = []
    with simulated_gpu(), pytest.MonkeyPatch.context() as patch:
        run = Pipeline.run

        def noted(pipeline, *stream, **inputs):
            if "corners" in inputs:
                lengths.append(len(inputs["corners"]))
            return run(pipeline, *stream, **inputs)

        patch.setattr(Pipeline, "run", noted)
        order, settings = [0, 1, 2], dm.Decoder(pipelines=1, **decoder)
        options = {"train": False, "crop": dm.Resize(8), "decoder": settings, "device": "cuda"}
        loader = small_loader(data.photos, 8, sampler=order, **options)
        ((short, _),) = loader
        order += range(3, 8)
        ((full, _),) = loader
        assert (to_pixels(short) == to_pixels(full)[:3]).all()
    return lengths


@pytest.mark.parametrize("resize", ["dali", "kernel"])
def test_a_short_first_batch_follows_a_full_one(data, resize):
    assert decoded_lengths(data, resize=resize) == [8, 3, 8]


def test_without_the_engines_nothing_more_is_decoded(data):
    assert decoded_lengths(data, hardware_share=0.0) == [3, 8]
