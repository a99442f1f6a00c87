"""`fastenc verify --model`."""

import pytest
import torch

from fastenc.cli import main
from fastenc.pretrained.fbank import LogMel
from tests.pretrained import published


@pytest.mark.parametrize("kind", ["speaker", "recogniser", "separator", "beats"])
def test_a_checkpoint_passes_against_its_host(request, tmp_path, capsys, kind):
    if kind == "beats":
        published.beats_file(tmp_path / "beats.pt")
    elif kind == "separator":
        published.separator_folder(tmp_path)
    source = tmp_path if kind in ("beats", "separator") else request.getfixturevalue(kind)[0]
    assert main(["verify", "--model", str(source)]) == 0
    rows = [line for line in capsys.readouterr().out.splitlines() if line.endswith(" ok")]
    assert len(rows) == (1 + (kind == "recogniser")) * (1 + torch.cuda.is_available())
    assert all(row.count("e-") + row.count("e+") == 3 for row in rows)  # The third is against upstream.


def test_a_wrong_front_end_is_a_mismatch(speaker, monkeypatch, capsys):
    right = LogMel.of_windows
    monkeypatch.setattr(LogMel, "of_windows", lambda *arguments: right(*arguments) * 1.01)
    assert main(["verify", "--model", str(speaker[0])]) == 1
    assert "MISMATCH" in capsys.readouterr().out
