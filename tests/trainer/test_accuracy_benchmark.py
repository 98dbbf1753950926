import json

import pytest

from benchmarks.accuracy.__main__ import main, tables
from dali_mix.trainer import write_shapes


def test_runs_resumes_and_keeps_other_settings_apart(tmp_path, capsys):
    output = tmp_path / "accuracy.json"
    write_shapes(tmp_path, train=22, val=2)
    command = ["--data", str(tmp_path), "--output", str(output), "--seeds", "1", "--epochs", "1"]
    main([*command, "--recipes", "timm"])
    capsys.readouterr()
    main([*command, "--recipes", "timm", "dali_mix", "AugMix"])
    assert "timm, seed" not in capsys.readouterr().out
    saved = output.read_text()
    assert list(json.loads(saved)["runs"]) == ["timm", "dali_mix", "AugMix"]
    with pytest.raises(SystemExit, match="choose another --output"):
        main([*command, "--epochs", "2"])
    assert output.read_text() == saved


def test_tables_give_mean_and_deviation():
    runs = {"timm": {str(seed): {"accuracy": 0.5 + seed / 100} for seed in range(3)}}
    assert "| timm | 51.0 ± 1.0 | 50.0, 51.0, 52.0 |" in tables(runs)
