"""Any order of loads, requests, streams, saves and closes answers as fresh instances do."""

import functools
from dataclasses import dataclass, field

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from llama_cpp import ClosedError, LlamaError, StateError
from llama_cpp.llama_multimodal import MTMDChatHandler
from llama_cpp.llama_speculative import SpecConfig
from tests.safety.support import (
    KINDS,
    PROMPT,
    SANITIZED,
    about_pictures,
    alive,
    chat,
    complete,
    in_child,
    load,
    same,
    text_of,
)

SEEING = ("vision", "mrope")
# They share prefixes that are longer and shorter than the sliding window. Three of the last overfill the context.
TEXTS = [PROMPT, PROMPT + " and runs", PROMPT[:30] + " in", PROMPT[:8], "Z", PROMPT * 3]
PICTURES = [(0,), (1,), (0, 1), (0, 0)]

questions = st.tuples(st.integers(0, len(TEXTS) + len(PICTURES) - 1), st.sampled_from([1, 5, 40]))
choices = st.integers(0, 11)
shapes = st.fixed_dictionaries({"n_parallel": st.sampled_from([1, 2, 3]), "n_batch": st.sampled_from([7, 256])})


def ask(llm, kind, question, **options):
    number, options["max_tokens"] = question
    if number >= len(TEXTS) and kind in SEEING:
        return chat(llm, about_pictures(*PICTURES[number - len(TEXTS)]), **options)
    return complete(llm, TEXTS[number % len(TEXTS)], **options)


@functools.cache
def fresh_answer(kind, question):
    with load(kind, n_ctx=256) as llm:
        return text_of(ask(llm, kind, question))


@dataclass(eq=False)
class Instance:
    llm: object
    kind: str
    closed: bool = False


@dataclass(eq=False)
class Stream:
    owner: Instance
    question: tuple
    chunks: object
    pieces: list = field(default_factory=list)


def pick(items, choice):
    return items[choice % len(items)]


def mostly_right_drafts(kind):
    texts = []
    with load(kind, n_ctx=256) as llm:
        for number in range(len(TEXTS) + len(PICTURES)):
            ask(llm, kind, (number, 40))
            texts.append(llm._input_ids.clip(0).tolist())

    def draft(ids):
        rest = next((text[len(ids) :] for text in texts if text[: len(ids)] == ids.tolist()), [])
        return [token if index % 6 else 1 for index, token in enumerate(rest, len(ids))]

    return draft


def machine(kinds, **drafting):
    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.instances, self.streams, self.states = [], [], []
            self.handlers = {kind: MTMDChatHandler(KINDS[kind]().mmproj, verbose=False) for kind in SEEING}

        @initialize(shape=shapes)
        def load_first(self, shape):
            self.load(kinds[0], shape, shares_handler=True)

        @precondition(lambda self: len(self.instances) < 3)
        @rule(kind=st.sampled_from(kinds), shape=shapes, shares_handler=st.booleans())
        def load(self, kind, shape, shares_handler):
            shared = shares_handler and kind in SEEING
            handler = {"mmproj_path": None, "chat_handler": self.handlers[kind]} if shared else {}
            self.instances.append(Instance(load(kind, n_ctx=256, **shape, **handler, **drafting), kind))

        @rule(choice=choices, question=questions)
        def complete(self, choice, question):
            instance = pick(self.instances, choice)
            same(text_of(ask(instance.llm, instance.kind, question)), fresh_answer(instance.kind, question))

        @rule(choice=choices, question=questions)
        def fail(self, choice, question):
            instance = pick(self.instances, choice)
            with pytest.raises(LlamaError):
                ask(instance.llm, instance.kind, question, logits_processor=lambda ids, scores: None)

        @rule(choice=choices, question=questions, count=st.integers(0, 3))
        def stream(self, choice, question, count):
            instance = pick(self.instances, choice)
            self.streams.append(Stream(instance, question, ask(instance.llm, instance.kind, question, stream=True)))
            self.read(-1, count)

        @precondition(lambda self: self.streams)
        @rule(choice=choices, count=st.sampled_from([1, 4, 99]))
        def read(self, choice, count):
            stream = pick(self.streams, choice)
            expected = fresh_answer(stream.owner.kind, stream.question)
            try:
                for _ in range(count):
                    stream.pieces.append(text_of(next(stream.chunks)))
            except StopIteration:
                same("".join(stream.pieces), expected)
                self.streams.remove(stream)
            except ClosedError:
                assert stream.owner.closed
                self.streams.remove(stream)
            assert expected.startswith("".join(stream.pieces)), (stream.pieces, expected)

        @precondition(lambda self: self.streams)
        @rule(choice=choices, closes=st.booleans())
        def abandon(self, choice, closes):
            stream = self.streams.pop(choice % len(self.streams))
            if closes:
                stream.chunks.close()

        @rule(choice=choices)
        def save(self, choice):
            instance = pick(self.instances, choice)
            self.states.append((instance.kind, instance.llm.save_state()))

        @precondition(lambda self: self.states)
        @rule(choice=choices, target_choice=choices)
        def restore(self, choice, target_choice):
            (kind, state), instance = pick(self.states, choice), pick(self.instances, target_choice)
            if kind == instance.kind:
                instance.llm.load_state(state)
                same(instance.llm._input_ids.tolist(), state.input_ids[: state.n_tokens].tolist())
            else:
                with pytest.raises(StateError):
                    instance.llm.load_state(state)

        @rule(choice=choices)
        def reset(self, choice):
            pick(self.instances, choice).llm.reset()

        @precondition(lambda self: len(self.instances) > 1)
        @rule(choice=choices)
        def close(self, choice):
            instance = self.instances.pop(choice % len(self.instances))
            instance.llm.close()
            instance.closed = True

        @precondition(lambda self: kinds[0] in SEEING and not self.streams)
        @rule()
        def close_handler(self):
            self.handlers[kinds[0]].close()

        @invariant()
        def handles_belong_to_someone(self):
            counts, n_open = alive(), len(self.instances)
            contexts = n_open * (1 + ("speculative" in drafting))
            same((counts.get("model", 0), counts.get("context", 0), counts.get("bitmap", 0)), (n_open, contexts, 0))
            assert counts.get("projector", 0) <= n_open
            assert max(counts.get("sampler", 0), counts.get("chunks", 0)) <= len(self.streams), counts

        def teardown(self):
            while self.streams:
                self.read(0, 99)
            for instance in self.instances:
                instance.llm.close()
            same(alive(), {})

    return Machine


@pytest.mark.parametrize("kinds", ["attention", "recurrent", "hybrid", "window", "mrope", "vision mrope attention"])
@in_child
def test_any_history_answers_as_a_fresh_instance(kinds):
    run(machine(kinds.split()))


@pytest.mark.parametrize("kind", ["hybrid", "window", "mrope", "heads"])
@in_child
def test_drafts_change_no_answer_in_any_history(kind):
    drafting = {"speculative": SpecConfig("mtp")} if kind == "heads" else {"draft_model": mostly_right_drafts(kind)}
    run(machine([kind], **drafting))


def run(state_machine):
    options = settings(
        max_examples=3 if SANITIZED else 15,
        stateful_step_count=40,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(state_machine, settings=options)
