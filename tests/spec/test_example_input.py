"""The examples' parameters and data files as people write them."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import orchestrator
from jobs.pretrain.token_file import open_tokens

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture
def plan(tmp_path):
    folder = shutil.copytree(JOBS / "pretrain", tmp_path / "Données d'été", ignore=lambda *_: ["runs"])
    np.arange(200, dtype="<u2").repeat(20).tofile(folder / "mes jetons é.bin")
    small = ["params.tokens=mes jetons é.bin", "params.layers=1", "params.width=20", "params.eval_share=0.1"]
    return lambda *overrides: orchestrator.plan(folder / "job.yaml", overrides=[*small, *overrides])


def test_numbers_in_quotes_give_the_same_model_and_splits(plan):
    written = plan("params.width=2e1", "params.vocabulary='256'", "params.eval_share='0.1'")

    assert written.model_dump(exclude={"job"}) == plan().model_dump(exclude={"job"})


@pytest.mark.parametrize("value", ["'1,5'", "1.5", "0", "true"])
def test_a_size_that_is_no_count_is_named(plan, value):
    with pytest.raises(orchestrator.InputError, match=r"params\.heads is .* Give a"):
        plan(f"params.heads={value}")


def test_a_token_files_suffix_may_have_any_case(tmp_path):
    with (tmp_path / "TOKENS.NPY").open("wb") as file:
        np.save(file, np.arange(4))

    assert open_tokens(tmp_path / "TOKENS.NPY").tolist() == [0, 1, 2, 3]


def test_text_is_not_taken_for_tokens(tmp_path):
    (tmp_path / "book.TXT").write_text("Call me Ishmael.")

    with pytest.raises(orchestrator.InputError, match=r"a \.txt file holds text"):
        open_tokens(tmp_path / "book.TXT")
