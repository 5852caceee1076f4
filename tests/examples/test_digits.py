import pytest
from sklearn.datasets import load_digits

import orchestrator

pytestmark = pytest.mark.slow


def test_the_demo_reads_97_percent_of_unseen_digits(example, ray_address):
    run = example("digits/job.yaml").run()

    assert [event.facts["ranks"] for event in run.events("attempt")] == [2]
    assert run.metrics[-1]["eval/top1"] >= 0.97
    predicted = list(orchestrator.predict(run.path, in_process=True))
    assert (load_digits().target[::5] == predicted).mean() == pytest.approx(run.metrics[-1]["eval/top1"])
