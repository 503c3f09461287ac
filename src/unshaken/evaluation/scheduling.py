"""Share the chunks of an evaluation between processes, and skip those that are stored."""

from collections.abc import Iterator
from pathlib import Path

from unshaken import migrations
from unshaken.distributed import World
from unshaken.evaluation.chunks import ChunkResult, Job, chunks, evaluate_chunk
from unshaken.evaluation.request import Request
from unshaken.evaluation.store import Store
from unshaken.findings import from_stored, to_stored
from unshaken.progress import Display, Tick, portion
from unshaken.runs import files
from unshaken.runtime import isolated


def outcomes(
    request: Request,
    job: Job,
    seed: int,
    store: Store | None,
    world: World,
    display: Display,
) -> Iterator[ChunkResult]:
    """Yield every chunk's result in order on the leader. Other processes compute but yield none."""

    def compute(number: int, tick: Tick) -> ChunkResult:
        images, labels = request.batch(slices[number])
        # Each chunk has its own seed, so resuming does not change the result.
        with isolated((seed * 1_000_003 + number + 1) % 2**63, request.device):
            outcome = evaluate_chunk(job, images, labels, tick)
        outcome["findings"] += [] if world.is_leader else job.model.findings
        return outcome

    slices = chunks(request.images, job.model.batching.chunk_images, world.size)
    paths = [store.chunk(rows) for rows in slices] if store else []
    stored = world.on_leader(lambda: {number for number, path in enumerate(paths) if path.exists()})
    turns = [range(len(slices))[at : at + world.size] for at in range(0, len(slices), world.size)]
    with display.task("Attacking") as advance:
        for done, turn in enumerate(turns):
            ours, tick = turn.start + world.rank, portion(advance, done, len(turns))
            computed = compute(ours, tick) if ours in turn and ours not in stored else {}
            for rank, number in enumerate(turn):
                outcome = world.to_leader(rank, computed)
                if not world.is_leader:
                    continue
                if store and outcome:
                    files.write_tree(paths[number], outcome | to_stored(outcome["findings"]))
                yield outcome or _stored(paths[number])


def _stored(path: Path) -> ChunkResult:
    outcome = migrations.chunk(files.read_tree(path))
    return outcome | {"findings": from_stored(outcome)}
