import os

import pytest

from tests.s3 import s3, s3_server  # noqa: F401


@pytest.fixture(autouse=True)
def _no_network(monkeypatch, tmp_path_factory):
    for name in [name for name in os.environ if name.startswith(("MLFLOW_", "WANDB_"))]:
        monkeypatch.delenv(name)
    home = str(tmp_path_factory.mktemp("wandb"))
    variables = {
        "DO_NOT_TRACK": "true",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "WANDB_ERROR_REPORTING": "false",
        "WANDB_MODE": "offline",
        **dict.fromkeys(("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"), home),
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
