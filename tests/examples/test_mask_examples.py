import re

from examples import train_mask_rcnn, train_segmenter


def losses_in(output):
    return [float(loss) for loss in re.findall(r"epoch \d+: loss ([\d.]+)", output)]


def test_mask_rcnn_learns_to_segment_held_out_shapes(capsys):
    score = train_mask_rcnn.main(
        ["--shapes", "48", "--epochs", "5", "--size", "64", "--batch-size", "2"]
    )
    output = capsys.readouterr().out
    assert score > 0.25  # COCO's mask AP
    assert f"mask AP {score:.3f}" in output


def test_the_segmenter_learns(capsys):
    score = train_segmenter.main(
        ["--shapes", "40", "--epochs", "8", "--size", "32", "--batch-size", "8"]
    )
    losses = losses_in(capsys.readouterr().out)
    assert losses[-1] < 0.6 * losses[0]
    assert score > 0.4  # all background would score below 1/3
