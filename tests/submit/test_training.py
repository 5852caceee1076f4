"""Jobs that are handed to a cluster."""

from tests.lab import assert_same_bits


def test_first(client, unbroken):
    run = client.job("first")
    done = client("submit", run.job, *client.there, "--follow")
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert_same_bits(run, unbroken)
    assert client.ask("status", "first")["state"] == "succeeded"
