import json

import orchestrator

# In order, step 3 has the samples 48 to 71, and its micro-batch 2 has 56 to 59.
IN_ORDER = {"kind": "micro-batch", "size": 24, "micro_size": 4, "shuffle": False}


def replay(run, step, **arguments):
    return orchestrator.replay(run.path, step=step, **{"in_process": True} | arguments)


def assert_matches(result, from_step):
    assert (result.match, result.compared_by, result.from_step) == (True, "fingerprint", from_step)


def contents(folder):
    """Returns everything in a folder, with the bytes and the time of the last change."""
    return {
        path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns)
        for path in (folder, *folder.rglob("*"))
    }


def edit_sample(workspace, index, value=3.0):
    (workspace.folder / "edits.json").write_text(json.dumps({index: value}))
