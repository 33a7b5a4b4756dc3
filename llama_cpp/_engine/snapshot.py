"""Saving sequence 0 as a `LlamaState`, and putting one back. Both run through `Engine.exclusively`."""

import numpy as np

from .._errors import ArgumentTypeError, EngineError, OutOfMemoryError, StateError
from .._native.context import WHOLE_CONTEXT, Context
from .engine import Engine
from .prompt import MediaSpan
from .state import LlamaState, seal, verify
from .state_blob import with_other_value_layout


def save(engine: Engine, seed: int) -> LlamaState:
    sequence, runner = engine.sequence, engine.runner
    engine.check_generates()
    engine.vacate(keep_sequence_zero=True)
    runner.memory.rewind(sequence, sequence.n)
    blob = engine.context.read_state(WHOLE_CONTEXT)
    scores = runner.scores[: sequence.n] if runner.logits_all else np.empty((0, engine.model.n_vocab), np.single)
    state = LlamaState(sequence.ids.copy(), scores.copy(), sequence.n, blob, len(blob), seed)
    return seal(state, _fingerprint(engine, sequence.adapters), tuple(sequence.spans))


def load(engine: Engine, state: LlamaState) -> None:
    if not hasattr(state, "llama_state"):
        raise ArgumentTypeError(f"load_state takes a LlamaState, not {type(state).__name__}.")
    sequence, runner, context = engine.sequence, engine.runner, engine.context
    engine.check_generates()
    stamp = getattr(state, "fingerprint", None)
    adapters = stamp.partition("+")[2] if isinstance(stamp, str) else engine.adapters.mix().tag
    spans = verify(state, fingerprint=_fingerprint(engine, adapters), n_ctx=context.n_ctx, n_vocab=engine.model.n_vocab)
    # With an unsealed state only llama.cpp can tell whether it fits, and its refusal wipes the memory.
    previous = None if stamp else _Undo(engine)
    engine.vacate()
    try:
        _write(context, bytes(state.llama_state))
        sequence.take_over(state.input_ids[: state.n_tokens], [MediaSpan(*span) for span in spans], adapters)
        sequence.needs_trim = True
    except BaseException:
        engine.vacate()
        if previous:
            previous.apply()
        raise
    finally:
        engine.vacate(keep_sequence_zero=True)
    if runner.logits_all and state.scores.size:
        rows = state.scores[: state.n_tokens]
        runner.scores[: len(rows)] = rows


class _Undo:
    def __init__(self, engine: Engine) -> None:
        self._context, self._sequence = engine.context, engine.sequence
        engine.runner.memory.rewind(self._sequence, self._sequence.n)
        self._held = self._sequence.ids[: self._sequence.n].copy(), self._sequence.spans, self._sequence.adapters
        self._blob = self._context.read_state(0) if self._sequence.n else b""

    def apply(self) -> None:
        if self._blob:
            self._context.write_state(0, self._blob)
            self._sequence.take_over(*self._held)


def _write(context: Context, blob: bytes) -> None:
    try:
        context.write_state(WHOLE_CONTEXT, blob)
        return
    except OutOfMemoryError:
        raise
    except EngineError as error:
        reason = str(error)
    context.handle.check_open()
    # Flash attention stores values in another layout.
    if converted := with_other_value_layout(blob):
        try:
            context.write_state(WHOLE_CONTEXT, converted)
            return
        except EngineError:
            pass
    raise StateError(f"Failed to set llama state data: {reason}. It needs the model and cache types that saved it.")


def _fingerprint(engine: Engine, adapters: str) -> str:
    return engine.model.fingerprint + (f"+{adapters}" if adapters else "")
