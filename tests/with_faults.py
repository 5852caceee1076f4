"""The command line with faults, for those that strike the controller: `with_faults.py FAULTS COMMAND...`."""

import json
import sys

from lab import injecting

from orchestrator.cli import main
from orchestrator.rank.faults import Fault

with injecting(map(Fault.model_validate, json.loads(sys.argv[1]))):
    main(sys.argv[2:])
