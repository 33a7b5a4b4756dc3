"""Embedding many token lists, packed into batches."""

from collections.abc import Iterator
from collections.abc import Sequence as Listing

import numpy as np

from .. import llama_cpp as raw
from .._call import Call
from .._errors import EngineError, OutOfMemoryError
from .._native.bridge import Interrupted
from .._native.context import Floats, Span
from .._native.process import dismiss_threads
from .engine import Engine

# Attention spans the whole batch, so on a CPU small batches are the faster ones.
_CPU_BATCH_TOKENS = 256


def longest_input(engine: Engine) -> tuple[int, str]:
    """How many tokens one text may have, and the setting that says so."""
    context = engine.context
    bounds = [(context.n_batch, "n_batch"), (context.n_ctx, "n_ctx")]
    # A causal reranker, too, reads its score from the last token.
    may_split = context.pooling_type not in (raw.LLAMA_POOLING_TYPE_MEAN, raw.LLAMA_POOLING_TYPE_CLS)
    if not (context.has_memory and context.is_causal and may_split):
        bounds.append((context.n_ubatch, "n_ubatch"))
    if engine.model.learned_positions:
        bounds.insert(0, (engine.model.learned_positions, "the model's trained length"))
    return min(bounds, key=lambda bound: bound[0])


def check_embeds(engine: Engine) -> None:
    engine.check_callable()
    if not engine.context.params.embeddings:
        raise EngineError("Llama model must be created with embedding=True to call this method")
    engine.check_has_weights()
    if engine.model.has_encoder and engine.context.has_memory:
        raise EngineError("Embeddings of encoder-decoder models are not supported. Convert the encoder alone.")


def check_reranks(engine: Engine) -> None:
    check_embeds(engine)
    if not engine.model.n_rank_scores:
        raise EngineError("rerank needs a reranking model, and this file has no classifier.")
    if engine.context.pooling_type != raw.LLAMA_POOLING_TYPE_RANK:
        raise EngineError("rerank needs a reranking model, loaded with pooling_type=LLAMA_POOLING_TYPE_RANK.")
    if engine.model.lacks_pooler:
        raise EngineError(
            "This cross-encoder's file lacks BERT's pooler, which llama.cpp's converter drops, so its scores would be "
            "noise. Llama.from_pretrained converts the original repository with it."
        )


def embed(engine: Engine, inputs: list[list[int]], call: Call) -> list[Floats]:
    """For each input a vector or, without pooling, a row for each token."""
    results: dict[int, Floats] = {}
    try:
        for pack in _packs(engine, [len(tokens) for tokens in inputs]):
            spans = [Span(seq, 0, np.array(inputs[i], np.intc), len(inputs[i])) for seq, i in enumerate(pack)]
            rows = None
            while rows is None:
                rows = engine.exclusively(_evaluate, engine, spans, call)
            results.update(zip(pack, rows, strict=True))
    finally:
        dismiss_threads()
    return [results[index] for index in range(len(inputs))]


def _evaluate(engine: Engine, spans: list[Span], call: Call) -> list[Floats] | None:
    """None if it was interrupted."""
    context = engine.context
    if context.has_memory:
        engine.vacate()
    engine.runner.use_adapters(engine.adapters.mix())
    context.output_embeddings(True)
    context.cancel.clear()
    try:
        call.on_cancel.add(context.cancel.set)
        engine.check_open()
        call.raise_if_cancelled()
        context.decode(spans)
        if context.pooling_type != raw.LLAMA_POOLING_TYPE_NONE:
            return list(context.embeddings(len(spans)))
        ends = np.cumsum([len(span.tokens) for span in spans])
        return np.split(context.embeddings(int(ends[-1])), ends[:-1])
    except Interrupted:
        return None
    except OutOfMemoryError:
        context.recover()
        raise
    finally:
        call.on_cancel.discard(context.cancel.set)
        if context.has_memory:
            for span in spans:
                context.truncate(span.sequence, 0)


def _packs(engine: Engine, lengths: Listing[int]) -> Iterator[list[int]]:
    """Indices of inputs, grouped into batches."""
    target, order = longest_input(engine)[0], list(range(len(lengths)))
    # Packing changes the rounding, and flash_attn=False asks for llama-cpp-python's numbers.
    if engine.context.params.flash_attn_type != raw.LLAMA_FLASH_ATTN_TYPE_DISABLED:
        order.sort(key=lengths.__getitem__)
        if not (engine.model.params.n_gpu_layers and raw.llama_supports_gpu_offload()):
            target = min(target, _CPU_BATCH_TOKENS)
    pack: list[int] = []
    total = 0
    for index in order:
        if pack and (total + lengths[index] > target or len(pack) == engine.context.n_seq_max):
            yield pack
            pack, total = [], 0
        pack.append(index)
        total += lengths[index]
    if pack:
        yield pack
