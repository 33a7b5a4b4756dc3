"""Hidden states, computed between the steps of other requests. The engine's own context is left as it is."""

import time
from contextlib import suppress

from .._call import Call
from .._errors import EngineError, too_long
from .._native.bridge import Interrupted
from .._native.context import Floats, Ids
from .._native.layers import LayerReader
from .._native.process import dismiss_threads
from .adapters import Adapters
from .engine import Engine

# Long enough for a thread that has been woken to take the engine's lock.
_HANDOVER_SECONDS = 0.002


def check_reads_layers(engine: Engine) -> None:
    engine.check_has_weights()
    if engine.model.has_encoder and engine.context.has_memory:
        raise EngineError("Hidden states of encoder-decoder models are not supported. Convert the encoder alone.")


def hidden_states(engine: Engine, tokens: Ids, index: int, call: Call) -> Floats:
    context = engine.context
    if not (context.has_memory and context.is_causal) and len(tokens) > context.n_ubatch:
        advice = "This model reads its input in one pass. Raise n_ubatch and n_batch."
        raise too_long(len(tokens), context.n_ubatch, advice)
    adapters = engine.adapters.mix().for_prompt(tokens)
    reader = engine.exclusively(LayerReader, context, tokens, index)
    try:
        call.on_cancel.add(reader.context.cancel.set)
        while reader.n_read < len(tokens):
            if any(request.awaited for request in engine.scheduler.requests()):
                dismiss_threads()
                time.sleep(_HANDOVER_SECONDS)
            engine.exclusively(_read_batch, reader, adapters, call)
        return reader.rows
    finally:
        call.on_cancel.discard(reader.context.cancel.set)
        reader.close()
        dismiss_threads()


def _read_batch(reader: LayerReader, adapters: Adapters, call: Call) -> None:
    call.raise_if_cancelled()
    # Each time, since an adapter may have been unloaded meanwhile.
    reader.context.use_adapters(adapters.at(reader.n_read).scaled)
    with suppress(Interrupted):
        reader.read_batch(adapters.start if reader.n_read < adapters.start else len(reader.rows))
