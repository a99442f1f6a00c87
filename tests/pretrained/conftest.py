import shutil

import pytest

from tests.pretrained.published import recogniser_folder, speechbrain_folder


@pytest.fixture(autouse=True)
def _offline(monkeypatch, tmp_path):
    """A mistaken path must not reach the real Hub."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))


@pytest.fixture(scope="session")
def speaker(tmp_path_factory):
    """A SpeechBrain folder that no test may change, and the host's model."""
    folder = tmp_path_factory.mktemp("speaker")
    return folder, speechbrain_folder(folder)


@pytest.fixture(scope="session")
def recogniser(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recogniser")
    return folder, recogniser_folder(folder)


@pytest.fixture
def speaker_copy(speaker, tmp_path):
    return shutil.copytree(speaker[0], tmp_path / "speaker")


@pytest.fixture
def recogniser_copy(recogniser, tmp_path):
    return shutil.copytree(recogniser[0], tmp_path / "recogniser")
