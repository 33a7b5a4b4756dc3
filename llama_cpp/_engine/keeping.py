"""What has been evaluated, copied to host memory so that another engine of the same model can go on from it."""

from contextlib import suppress
from dataclasses import dataclass, field

from .._errors import EngineError
from .._native.context import WHOLE_CONTEXT, Checkpoint, Floats, Ids
from .engine import Engine
from .prompt import MediaSpan


@dataclass
class _Sequence:
    index: int
    ids: Ids
    spans: list[MediaSpan]
    adapters: str
    last_used: float
    logits: Floats | None = None
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)


@dataclass
class Evaluated:
    """Without a state, it has only the ids of sequence 0, which are evaluated again when they are needed."""

    sequences: list[_Sequence]
    # Of the whole context: that of a single sequence repeats shared cells, and lacks those behind a sliding window.
    state: bytes = b""
    scores: Floats | None = None

    @property
    def n_bytes(self) -> int:
        arrays = [array for each in self.sequences for array in (each.ids, each.logits, *each.checkpoints.values())]
        return len(self.state) + sum(array.nbytes for array in (*arrays, self.scores) if array is not None)


def keep(engine: Engine, room: int) -> Evaluated:
    """Within `exclusively`. To fit `room`, it empties the stalest sequences, and last the one that programs can see."""
    first = engine.sequence
    bare = _Sequence(0, first.ids[: first.n].copy(), list(first.spans), first.adapters, first.last_used)
    with suppress(MemoryError):  # which is when sleep is needed most
        if any(sequence.n for sequence in engine.scheduler.sequences) and (whole := _copy_out(engine, room)):
            return whole
    return Evaluated([bare] if len(bare.ids) else [])


def restore(engine: Engine, evaluated: Evaluated) -> None:
    """Within `exclusively`, on an engine that has evaluated nothing."""
    is_written = _write(engine, evaluated.state)
    for kept in evaluated.sequences:
        sequence = engine.scheduler.sequences[kept.index]
        if is_written or not kept.index:
            sequence.take_over(kept.ids, kept.spans, kept.adapters)
            sequence.last_used, sequence.needs_trim = kept.last_used, True
            # The mark has whoever reads the context, such as `save_state`, evaluate what is missing first.
            sequence.ended_in_draft = not is_written
        if is_written:
            sequence.logits, sequence.checkpoints = kept.logits, dict(kept.checkpoints)
    if is_written and evaluated.scores is not None:
        engine.runner.scores[: len(evaluated.scores)] = evaluated.scores


def _copy_out(engine: Engine, room: int) -> Evaluated | None:
    runner, first, n_visible = engine.runner, engine.sequence, engine.sequence.n
    runner.memory.adopt_logits(first)
    for sequence in engine.scheduler.sequences:
        runner.memory.rewind(sequence, sequence.n)
    if first.n < n_visible:
        return None
    scores = runner.scores[: first.n] if runner.logits_all else None
    others = sorted(engine.scheduler.sequences[1:], key=lambda sequence: -sequence.last_used)
    while (left := room - engine.context.state_size(WHOLE_CONTEXT) - getattr(scores, "nbytes", 0)) < 0:
        if not others:
            return None
        runner.memory.clear(others.pop())
    result = Evaluated([], engine.context.read_state(WHOLE_CONTEXT), None if scores is None else scores.copy())
    for held in (sequence for sequence in (first, *others) if sequence.n):
        kept = _Sequence(held.index, held.ids[: held.n].copy(), list(held.spans), held.adapters, held.last_used)
        kept.logits = None if held.logits is None else held.logits.copy()
        for cells, checkpoint in sorted(held.checkpoints.items(), reverse=True):
            if (left := left - checkpoint.nbytes) >= 0:
                kept.checkpoints[cells] = checkpoint
        result.sequences.append(kept)
    return result


def _write(engine: Engine, state: bytes) -> bool:
    if state:
        try:
            engine.context.write_state(WHOLE_CONTEXT, state)
            return True
        except EngineError:
            engine.vacate()  # on other devices than before, the cache may have another layout
    return False
