"""Makes the plan from the first worker that builds the recipe, and checks later workers against it."""

from collections.abc import Sequence

from orchestrator.checkpoint.manifest import SaveId
from orchestrator.control.launch_request import LaunchRequest
from orchestrator.errors import InputError
from orchestrator.planning import Plan, RankPlan, make_plan
from orchestrator.planning.copies import count_copies
from orchestrator.planning.memory import Memory, device_limit
from orchestrator.planning.mismatch import find_mismatch
from orchestrator.planning.placement_map import map_placement
from orchestrator.protocol.messages import BuildResult, Prepare
from orchestrator.runs.journal import Journal
from orchestrator.runs.ownership import Ownership
from orchestrator.runs.records import Branch, Launch


class LaunchPlanner:
    def __init__(self, request: LaunchRequest, ownership: Ownership, journal: Journal) -> None:
        self._request = request
        self._ownership = ownership
        self._journal = journal
        self._first: tuple[BuildResult, Plan] | None = None
        self._job = request.running_job
        self._peaks: dict[int, Memory] = {}  # By the number of ranks.
        self._has_warned_of_copies = False

    def find_mismatch(self, built: BuildResult) -> str | None:
        """Returns why a later worker cannot train with the others, or None if it can."""
        return self._first and find_mismatch(self._first[0].inventory, built.inventory, "A new rank")

    def prepare_order(self, built: BuildResult, slot: int) -> Prepare:
        """Returns the order for a worker that has built the recipe. The first call makes the plan."""
        request, previous = self._request, self._request.previous
        if self._first is None:
            self._first = built, self._plan(built)
            before, now = previous and previous.train_length, built.inventory.train_length
            if previous and (before or None) != now:
                lengths = f"{before or 'streamed'} to {now or 'streamed'}"
                self._journal.caveat(f"the training data went from {lengths} samples")
            acts_on_scores = "after_evaluate" in built.inventory.hooks
            if (
                previous
                and acts_on_scores
                and previous.built_job.evaluate.every != request.job.evaluate.every
            ):
                self._journal.caveat("evaluate.every changed, and the recipe acts after each evaluation")
        first, plan = self._first
        if differences := ((previous and previous.platform) or first.platform).differences(built.platform):
            self._journal.caveat(f"a rank joined with {', '.join(differences)}")
        for caveat in built.caveats:
            self._journal.caveat(caveat)
        part = plan.for_rank(min(slot, plan.most_ranks - 1)) if plan.layout.keeps_model else None
        return Prepare(
            plan=part, horizon=plan.pins.horizon, pins=plan.pins, schedule_changed=request.schedule_changed
        )

    def part(self, rank: int, world_size: int) -> RankPlan | None:
        """Returns a rank's part of the plan, or None if the part does not change between attempts."""
        assert self._first is not None
        return None if self._first[1].layout.keeps_model else self._first[1].for_rank(rank, world_size)

    def of_first_stage(self, hashes: dict[str, str]) -> dict[str, str]:
        """Leaves out the tensors that rank 0 holds, but that a later pipeline stage uses and saves."""
        assert self._first is not None
        spreads = self._first[1].spreads
        return {
            name: each for name, each in hashes.items() if name not in spreads or not spreads[name].stages[0]
        }

    def fits(self, world_size: int) -> bool:
        """Whether so few ranks can hold the model.

        Only `ranks.min` is known to leave room for the activations. Below it, they get half of the memory.
        """
        assert self._first is not None
        if world_size >= self._job.ranks.min or not self._job.parallel.splits_model:
            return True
        limit = device_limit(self._job, self._first[0].device_bytes)
        return limit is None or 2 * self._peak_memory(world_size).total <= limit

    def copies(self, nodes: Sequence[str]) -> int:
        """Returns how many further copies of each part an attempt keeps, given the node of each rank."""
        assert self._first is not None
        job = self._job
        if not job.parallel.splits_model or len(nodes) == 1:
            return 0
        copies = count_copies(job, self._peak_memory(len(nodes)), nodes, self._first[0].node_bytes)
        if not (copies or job.recovery.copies == 0 or self._has_warned_of_copies):
            self._has_warned_of_copies = True
            text = (
                f"On {len(nodes)} ranks, host memory has no room for copies of the state, so a lost rank "
                "costs the steps since the checkpoint. Give the ranks more memory, or set recovery.copies."
            )
            self._journal.event("warning", text, "warning")
        return copies

    def _peak_memory(self, world_size: int) -> Memory:
        assert self._first is not None
        if world_size not in self._peaks:
            self._peaks[world_size] = self._first[1].peak_memory(world_size)
        return self._peaks[world_size]

    @property
    def may_catch_up(self) -> bool:
        """Whether the state is so large that new ranks should get it while the others train on."""
        assert self._first is not None
        plan = self._first[1]
        return plan.layout.keeps_model and plan.checkpoint_bytes > self._job.recovery.catch_up_above

    def launch(self, checkpoint: SaveId | None, world_size: int) -> None:
        """Records the launch. From then on, this owner's settings and lineage are those of the run."""
        assert self._first is not None
        (built, plan), request = self._first, self._request
        launch = Launch(
            job=request.job,
            folder=str(request.folder),
            code=request.code.digest,
            pins=plan.pins,
            hooks=built.inventory.hooks,
            train_length=built.inventory.train_length or 0,
            platform=built.platform,
            versions=built.versions,
            branch=Branch(owner=checkpoint.owner, step=checkpoint.step) if checkpoint else None,
            placement=map_placement(plan, world_size),
        )
        self._ownership.record_launch(launch, request.code)
        for kind, text in request.launch_events:
            self._journal.event(kind, text)
        for note in plan.notes:
            self._journal.event("note", note, "warning" if note in built.inventory.warnings else "notice")

    def _plan(self, built: BuildResult) -> Plan:
        request, store = self._request, self._ownership.run.store
        plan = make_plan(self._job, built.inventory, request.source, request.pins, built.device_bytes)
        needed, free = plan.checkpoint_bytes, store.free_bytes()
        if free is not None and free < needed:
            raise InputError(
                f"A checkpoint takes about {needed / 2**20:,.1f} MiB, and {store.url} has "
                f"{free / 2**20:,.1f} free. Make room, or set storage to another folder.",
                setting="storage",
            )
        self._journal.update(steps=plan.steps, most_ranks=plan.most_ranks)
        return plan
