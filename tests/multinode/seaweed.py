"""SeaweedFS on a machine of its own, as the S3 that outlives every cluster."""

import json
import secrets
import shutil
from pathlib import Path

from tests.multinode.machines import HOME, poll

BUCKET = "bucket"
S3 = f"s3://{BUCKET}/runs"


class Seaweed:
    def __init__(self, network):
        found = shutil.which("weed")
        assert found, "SeaweedFS's `weed` is not on PATH. docs/clusters.md says how to get it."
        weed = Path(found).resolve()
        self.machine = machine = network.boot(reads=[weed.parent])
        key, secret = secrets.token_hex(10), secrets.token_hex(20)
        self.variables = {
            "AWS_ENDPOINT_URL": f"http://{machine.address}:8333",
            "AWS_ACCESS_KEY_ID": key,
            "AWS_SECRET_ACCESS_KEY": secret,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        user = {
            "name": "user",
            "credentials": [{"accessKey": key, "secretKey": secret}],
            "actions": ["Admin"],
        }
        machine.file(f"{HOME}/s3.json").write_text(json.dumps({"identities": [user]}))
        self._server = machine.start(
            weed,
            "server",
            f"-ip={machine.address}",
            f"-dir={HOME}",
            "-master.telemetry=false",
            "-master.raftHashicorp",  # The other kind takes 15 s to elect its only member.
            "-master.volumeSizeLimitMB=64",
            "-volume.max=32",
            "-volume.minFreeSpace=10MiB",
            "-s3",
            "-s3.config=s3.json",
        )
        poll(self._is_listening)
        machine.run(
            weed, "shell", f"-master={machine.address}:9333", input=f"s3.bucket.create -name {BUCKET}"
        )

    def _is_listening(self):
        assert self._server.poll() is None, self._server.output.read_text()
        return self.machine.listening(8333)
