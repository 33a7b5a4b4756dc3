"""One step of the generation loop: place requests, evaluate a batch, pick tokens.

A step may be cut short anywhere by a KeyboardInterrupt. The next one then finds each sequence marked for trimming,
or behind its request, and catches up. Only picking and drafting cannot be repeated. Signal handlers raise on the main
thread, so that thread does these two for its own call alone.
"""

import copy
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from .. import llama_cpp as raw
from .._errors import ContextFullError, EngineError, InvalidArgumentError, LlamaError, OutOfMemoryError, too_long
from .._locks import cached_property
from .._native.bridge import Interrupted, NoRoom
from .._native.context import Context, Floats, Ids, Span
from .adapters import Adapters
from .drafts import NO_TOKENS, BatchCost, StepCost
from .encoder_cache import EncoderCache
from .logprobs import score
from .memory import Memory
from .request import Request, State
from .scheduler import Scheduler
from .sequence import Sequence
from .shifting import cells_to_drop

_ROWS_AT_ONCE = 64
_MOST_REQUESTS_WITH_DRAFTS = 4
# Up to here our CPU kernels give a token the same bits as on its own. Tiled attention rounds differently.
_WIDEST_BATCH_WITH_DRAFTS = 63


class _Part(NamedTuple):
    """A request's share of a batch. The first `n_own` tokens of the span are its own, and the rest a draft."""

    request: Request
    sequence: Sequence
    span: Span
    n_own: int


class Runner:
    def __init__(self, context: Context, n_parallel: int, logits_all: bool) -> None:
        self.context, self.logits_all = context, logits_all
        self.capacity = _capacity_of(context)
        self.memory = Memory(context)
        self.scheduler = Scheduler(
            n_parallel, context.n_ctx, context.longest_batch, shares_cells=self.memory.shares_cells
        )
        self.encoder_cache = EncoderCache()
        self.in_flight: list[Request] = []
        # Those that the context is set to, if that is known.
        self.adapters: Adapters | None = Adapters()
        self._has_set_adapters = False
        # If set, a program's own loop goes on when the context is full, and so many leading tokens stay.
        self.n_keep: int | None = None
        self._batch_cost = BatchCost.of(context.model)

    @cached_property
    def scores(self) -> Floats:
        """With `logits_all`, row i holds the logits that follow cell i of sequence 0."""
        rows = self.context.n_ctx if self.logits_all else self.context.n_batch
        return np.zeros((rows, self.context.model.n_vocab), np.single)

    def keep_all_logits(self, wanted: bool) -> None:
        if wanted != self.logits_all:
            self.logits_all = wanted
            self.drop_scores()

    def drop_scores(self) -> None:
        vars(self).pop("scores", None)

    def take_scores(self, rows: Floats) -> None:
        """A whole array is used in place of ours: programs swap two of them for each token, and they are large."""
        is_whole = isinstance(rows, np.ndarray) and rows.shape == self.scores.shape and rows.dtype == np.single
        if is_whole and rows.flags.writeable:
            self.scores = rows
        else:
            self.scores[: len(rows)] = rows[: self.context.n_ctx]

    def switch_to(self, context: Context) -> None:
        """Go on in another context of the model, with the same tokens. Those that it lacks are evaluated again."""
        for request in self.scheduler.requests():
            request.end("error", EngineError("The model was given another context during this call."))
            request.release()
            self.scheduler.retire(request, time.monotonic())
        if self._has_set_adapters and not self.context.handle.closed:
            self.use_adapters(Adapters())  # they may be unloaded while the program still uses that context
        resized = (context.n_ctx, context.n_batch) != (self.context.n_ctx, self.context.n_batch)
        scores = vars(self).pop("scores", None) if resized else None
        self.scheduler.change_context(context.n_ctx, context.longest_batch)
        self.context, self.capacity = context, _capacity_of(context)
        self.memory = Memory(context, self.memory.most_checkpoints)
        self.doubt_adapters()
        if self.logits_all and scores is not None:
            self.take_scores(scores[: self.scheduler.sequences[0].n])

    def doubt_adapters(self) -> None:
        """Have the next step set them again. Where we never set any, a program's own stay."""
        if self._has_set_adapters:
            self.adapters = None

    def step(self, caller: Request) -> bool:
        """Returns whether anything was done."""
        scheduler = self.scheduler
        while scheduler.waiting and (placement := scheduler.next_placement(caller, time.monotonic())):
            self._place(*placement)
        for request in tuple(scheduler.running):
            self._settle(request, caller)
        if caller.served:
            return True
        for request in scheduler.running:
            if request.active and not request.can_pick:
                self._align(request)
        plan = scheduler.plan(caller)
        if plan.tokens:
            began = time.perf_counter()
            batch = self._with_drafts(plan.tokens, caller)
            self._attempt([request for request, _ in plan.tokens], lambda: self._decode_texts(batch))
            for request, _ in plan.tokens:
                self._settle(request, caller)
            scheduler.spent_on_text(time.perf_counter() - began)
        # A caller that has its whole answer leaves the media to those who wait for it.
        if (reader := plan.media) and reader.sequence and not reader.ended and not caller.ended:
            began = time.perf_counter()
            self._attempt([reader], lambda: self._decode_media(reader))
            scheduler.spent_on_media(reader, time.perf_counter() - began)
        return bool(plan.tokens or plan.media)

    def suspend(self, sequence: Sequence) -> None:
        """Take the sequence from its request, if it has one."""
        if request := self.scheduler.holders.get(sequence):
            if not request.ended:
                kept = (self.scores if sequence.index == 0 else self.scores[:0]) if self.logits_all else None
                self.memory.swap_out(request, sequence, kept)
            self.scheduler.suspend(request)

    def use_adapters(self, adapters: Adapters) -> None:
        if adapters != self.adapters:
            self.adapters, self._has_set_adapters = None, True
            self.context.use_adapters(adapters.scaled)
            self.adapters = adapters

    def _place(self, request: Request, sequence: Sequence, donor: Sequence | None) -> None:
        self.suspend(sequence)
        if self._keeps_scores(sequence):
            donor = None
            if request.swapped and request.swapped.scores is not None:
                self.memory.clear(sequence)
                self.scores[: request.swapped.n] = request.swapped.scores
            else:
                request.swapped = None
        if request.state is State.SUSPENDED and request.reader.is_main_thread and request.policy.lookahead:
            # Nobody else runs it ahead, and a swap for every token would cost more than the token.
            request.policy.portion = request.policy.lookahead
        while request.swapped and (idle := self.scheduler.in_the_way(sequence, request.swapped.n)):
            self.memory.clear(idle)
        self.memory.prepare(request, sequence, donor)
        self.scheduler.place(request, sequence)

    def _may_pick(self, request: Request, caller: Request) -> bool:
        """With one sequence, a request's callbacks run on its reader's thread only."""
        return request is caller or (len(self.scheduler.sequences) > 1 and not caller.reader.is_main_thread)

    def _settle(self, request: Request, caller: Request) -> None:
        """Pick tokens for as long as their logits are at hand."""
        while request.active and self._may_pick(request, caller) and (sequence := request.sequence):
            if sequence.ahead and sequence.n < request.n:
                token, logits = sequence.ahead.popleft()
                if token != request.ids[sequence.n]:
                    sequence.ahead.clear()
                    return
                self._keep_scores(sequence, sequence.n, logits[None])
                sequence.append(request.ids[sequence.n : sequence.n + 1], logits)
            elif sequence.n == request.n and sequence.logits is not None:
                try:
                    self._pick(request, sequence.logits)
                except BaseException as error:
                    if request is caller:
                        raise  # at once: a signal handler's exception must not wait behind tokens
                    request.end("error", error)
                # `sample` reads sequence 0's row. The others would pile up in the heap of each thread that runs a step.
                if sequence.index:
                    sequence.logits = None
            else:
                if request.n > self.capacity:
                    try:
                        self._shift(request, sequence)
                    except ContextFullError as error:
                        request.end("error", error.with_traceback(None))
                return

    def _shift(self, request: Request, sequence: Sequence) -> None:
        """Make room by dropping old tokens, or raise. The sampler goes on as it is."""
        if self.n_keep is None:
            raise self.context_full(request.n)
        gap = cells_to_drop(self.capacity, request.n - self.capacity, self.n_keep, request.spans)
        if request.adapters.start > gap.start:
            raise self.context_full(request.n)  # an activated adapter would lose its place
        if speculation := request.speculation:  # its drafters know the text as it was
            request.speculation = None
            speculation.close(request.ids[: request.n])
        self.memory.rewind(sequence, min(gap.start, sequence.n))
        request.spans = [span for span in request.spans if span.end <= gap.start]
        request.ids[gap.start : request.n - len(gap)] = request.ids[gap.stop : request.n]
        request.n -= len(gap)

    def _pick(self, request: Request, logits: Floats) -> None:
        picker = request.picker
        if picker is None or (token := picker.pick(request.ids[: request.n], logits)) is None:
            request.end("stop")
            return
        if picker.n_top_logprobs is not None:
            request.report.scores.append(score(logits, token, picker.n_top_logprobs))
        request.extend([token])
        request.output.append(token)
        # Without a lookahead the reader decides when to stop.
        if request.policy.lookahead and token in self.context.model.end_tokens:
            request.end("stop")
        elif request.policy.lookahead and request.tokens_left == 0:
            request.end("length")
        elif request.served:
            request.reader.wake()

    def _align(self, request: Request) -> None:
        """Leave nothing in memory beyond the sequence's cells, and at least one cell to evaluate."""
        if sequence := request.sequence:
            if sequence.needs_trim or sequence.n == request.n:
                self.memory.rewind(sequence, min(sequence.n, request.n - 1))
            if request.checkpoints_due:
                self.memory.checkpoint_if_due(request, sequence)

    def _attempt(self, requests: list[Request], work: Callable[[], None]) -> None:
        self.context.cancel.clear()
        self.in_flight = requests
        try:
            if not all(request.ended for request in requests):
                self.use_adapters(requests[0].adapters_now)
                work()
        except Interrupted:
            pass  # whoever is still wanted tries again in the next step
        except NoRoom:
            if victim := self.scheduler.victim():
                self.suspend(victim)
                self.memory.clear(victim)
            else:
                requests[0].end("error", self.context_full(requests[0].n))
        except (EngineError, InvalidArgumentError) as error:
            for request in requests:
                request.end("error", copy.copy(error))
        finally:
            self.in_flight = []

    def _with_drafts(self, planned: list[tuple[Request, int]], caller: Request) -> list[_Part]:
        spare = min(self.context.longest_batch, _WIDEST_BATCH_WITH_DRAFTS) - sum(count for _, count in planned)
        batch = []
        for request, count in planned:
            if sequence := request.sequence:
                tokens = request.ids[sequence.n : sequence.n + count]
                reaches_end = sequence.n + count == request.n
                drafts_pay = reaches_end and request.speculation and len(planned) <= _MOST_REQUESTS_WITH_DRAFTS
                draft = self._draft(request, caller, sequence, spare, len(planned)) if drafts_pay else NO_TOKENS
                if len(draft):
                    tokens, spare = np.concatenate((tokens, draft)), spare - len(draft)
                every_row = (
                    self._keeps_scores(sequence) or request.reusable < request.n or request.policy.wants_embeddings
                )
                n_outputs = len(tokens) if every_row else reaches_end + len(draft)
                span = Span(sequence.index, sequence.position(sequence.n), tokens, n_outputs)
                batch.append(_Part(request, sequence, span, count))
        return batch

    def _decode_texts(self, batch: list[_Part]) -> None:
        groups: dict[int, list[_Part]] = {}
        for part in batch:
            groups.setdefault(len(part.span.tokens) if self.context.needs_equal_spans else 0, []).append(part)
        for group in groups.values():
            self._decode_text(group)

    def _decode_text(self, batch: list[_Part]) -> None:
        embeds = len(batch) == 1 and batch[0].request.policy.wants_embeddings
        self.context.output_embeddings(embeds)
        sequences, spans = [part.sequence for part in batch], [part.span for part in batch]
        self.memory.before_batch(sequences)
        self._evaluate(sequences, lambda: self.context.decode(spans))
        if self.memory.heads:
            self.memory.heads.observe(spans)
        first = 0
        for request, sequence, span, count in batch:
            if embeds and self.context.pooling_type != raw.LLAMA_POOLING_TYPE_NONE:
                sequence.append(span.tokens)
                if sequence.n == request.n:
                    request.end("stop")
            else:
                self._collect(request, sequence, span, count, first)
            sequence.needs_trim = sequence.holds_draft = len(span.tokens) > count
            sequence.decode_failed = False
            first += len(span.tokens)

    def _collect(self, request: Request, sequence: Sequence, span: Span, count: int, first: int) -> None:
        """Take a span's logits out of the batch, whose row `first` is its first token's."""
        if self._keeps_scores(sequence) or request.reusable < request.n:
            for offset in range(0, count, _ROWS_AT_ONCE):
                rows = self.context.logits(first + offset, min(count - offset, _ROWS_AT_ONCE))
                self._keep_scores(sequence, sequence.n + offset, rows)
                _score_prompt(request, sequence.n + offset, rows)
        if sequence.n + count < request.n:
            sequence.append(span.tokens)
            return
        rows = self.context.logits(first + count - 1, len(span.tokens) - count + 1)
        sequence.append(span.tokens[:count], rows[0])
        if len(rows) > 1:
            sequence.ahead.extend(zip(span.tokens[count:].tolist(), rows[1:], strict=True))

    def _decode_media(self, request: Request) -> None:
        if not (sequence := request.sequence) or not (span := request.next_span(sequence.n)):
            return
        if (chunk := request.prompt.media.get(span)) is None:
            raise EngineError("The media of this history has left the context's memory. Send the messages again.")
        if span.end == request.n:
            raise InvalidArgumentError("A prompt cannot end with media: the chat template must add text after it.")
        rows = self.encoder_cache.encode(chunk, self.context.cancel)
        self.context.output_embeddings(False)
        position = sequence.position(sequence.n)
        self._evaluate([sequence], lambda: chunk.decode(self.context, rows, sequence.index, position), whole=False)
        sequence.spans.append(span)
        sequence.append(request.ids[span.start : span.end])
        sequence.needs_trim = sequence.decode_failed = False

    def _evaluate(self, sequences: list[Sequence], decode: Callable[[], None], whole: bool = True) -> None:
        """The sequences count as damaged until the caller has recorded the result."""
        for sequence in sequences:
            sequence.needs_trim = sequence.decode_failed = True
        try:
            decode()
        except NoRoom:
            for sequence in sequences:
                sequence.decode_failed = not whole
            raise
        except Interrupted:
            raise
        except EngineError as error:
            # Both a GPU's failure and `recover` empty the memory. A trim finds that out, and starts again.
            for sequence in self.scheduler.sequences:
                sequence.needs_trim = True
            if isinstance(error, OutOfMemoryError):
                self.context.recover()
            raise

    def _draft(self, request: Request, caller: Request, sequence: Sequence, spare: int, n_requests: int) -> Ids:
        if not request.speculation or not self._may_pick(request, caller):
            return NO_TOKENS
        n_pending = request.n - sequence.n
        n_revocable, longest = self.memory.draft_limits(sequence, n_pending, n_requests)
        room = min(longest, spare, (request.tokens_left or self.capacity) - 1, self.capacity - request.n - 1)
        cost = StepCost(self._batch_cost, n_pending, n_requests, n_revocable)
        try:
            draft = request.speculation.draft(request.ids[: request.n], sequence, room, cost)
            if len(draft) > n_revocable:
                self.memory.checkpoint_for_draft(sequence)
        except BaseException as error:
            if request is caller:
                raise
            request.end("error", error)
            return NO_TOKENS
        return draft

    def _keeps_scores(self, sequence: Sequence) -> bool:
        return self.logits_all and sequence.index == 0

    def _keep_scores(self, sequence: Sequence, cell: int, rows: Floats) -> None:
        if self._keeps_scores(sequence):
            self.scores[cell : cell + len(rows)] = rows

    def context_full(self, n_tokens: int) -> LlamaError:
        return too_long(n_tokens, self.capacity, "Call reset(), or raise n_ctx.", ContextFullError)


def _capacity_of(context: Context) -> int:
    return min(context.n_ctx, context.model.learned_positions or context.n_ctx)


def _score_prompt(request: Request, first_cell: int, rows: Floats) -> None:
    scores = request.report.prompt_scores
    if scores is not None and request.picker:
        for cell, row in enumerate(rows, first_cell):
            if cell == len(scores) < request.n_prompt - 1:
                scores.append(score(row, int(request.ids[cell + 1]), request.picker.n_top_logprobs or 0))
