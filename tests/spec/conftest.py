from pathlib import Path

import pytest

from orchestrator.errors import InputError
from orchestrator.spec import load_job

REQUIRED = "name: digits\nrecipe: recipe.py:Digits\nsteps: 300\n"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Loads job.yaml, whose text starts on line 4 unless it is the `whole` file."""
    monkeypatch.chdir(tmp_path)

    def load(text="", *overrides, whole=False):
        raw = text if isinstance(text, bytes) else ("" if whole else REQUIRED).encode() + text.encode()
        Path("job.yaml").write_bytes(raw)
        return load_job("job.yaml", overrides)

    return load


@pytest.fixture
def refusal(load):
    def refusal(*args, **options):
        with pytest.raises(InputError) as caught:
            load(*args, **options)
        return str(caught.value)

    return refusal
