"""Who frees a projector, and when, for a handler that outlives its models or serves several."""

import itertools
import weakref
from contextlib import ExitStack
from pathlib import Path

import pytest

from llama_cpp import live_handles, llama_cpp, mtmd_cpp
from llama_cpp._errors import ClosedError, ModelLoadError
from llama_cpp._native.projector import Projector
from llama_cpp.llama_multimodal import Llava15ChatHandler, MTMDChatHandler
from tests.media.chatting import answer, chat, load
from tests.media.samples import noise, part, user
from tests.support import models
from tests.support.process import ROOT, run_python

PICTURE = user(part(noise()))


@pytest.fixture
def events(monkeypatch):
    """("made" or "freed", "projector" or "model", address of the model), as the native calls happen."""
    log, owners = [], {}
    init, load_ours, free, free_model = (
        mtmd_cpp.mtmd_init_from_file,
        Projector.load,
        mtmd_cpp.mtmd_free,
        llama_cpp.llama_model_free,
    )

    def made(address, model):
        owners[address] = model
        log.append(("made", "projector", model))
        return address

    def record_load(model, *args, **kwargs):
        projector = load_ours(model, *args, **kwargs)
        made(projector.address, model.handle.pointer)
        return projector

    def record_free(address):
        log.append(("freed", "projector", owners.get(address)))
        if owners.pop(address, None):  # a second free fails the test, not the process
            free(address)

    monkeypatch.setattr(mtmd_cpp, "mtmd_init_from_file", lambda path, model, p: made(init(path, model, p), model))
    monkeypatch.setattr(Projector, "load", record_load)
    monkeypatch.setattr(mtmd_cpp, "mtmd_free", record_free)
    monkeypatch.setattr(llama_cpp, "llama_model_free", lambda m: log.append(("freed", "model", m)) or free_model(m))
    return log


def life_of(model):
    return [("made", "projector", model), ("freed", "projector", model), ("freed", "model", model)]


class OwnPointer(Llava15ChatHandler):
    """Makes its projector itself, and frees it from the handler's stack."""

    def stack_for(self, llama_model):
        return self._exit_stack

    def _init_mtmd_context(self, llama_model):
        if self.mtmd_ctx is None:
            params = self._mtmd_cpp.mtmd_context_params_default()
            params.n_threads = 1
            self.mtmd_ctx = self._mtmd_cpp.mtmd_init_from_file(self.clip_model_path.encode(), llama_model.model, params)
            self.stack_for(llama_model).callback(self.free)

    def free(self):
        if self.mtmd_ctx is not None:
            self._mtmd_cpp.mtmd_free(self.mtmd_ctx)
            self.mtmd_ctx = None


class OwnPointerOnTheModelsStack(OwnPointer):
    def stack_for(self, llama_model):
        return llama_model._stack


class WithoutOurInit(OwnPointer):
    def __init__(self, clip_model_path):
        self.clip_model_path, self._mtmd_cpp, self._exit_stack, self.mtmd_ctx = (
            clip_model_path,
            mtmd_cpp,
            ExitStack(),
            None,
        )


class FreesOurs(OwnPointer):
    def _init_mtmd_context(self, llama_model):
        Llava15ChatHandler._init_mtmd_context(self, llama_model)
        self._exit_stack.callback(self.free)


STOCK = [MTMDChatHandler, Llava15ChatHandler]
every_kind = pytest.mark.parametrize(
    "kind", [*STOCK, OwnPointer, OwnPointerOnTheModelsStack, WithoutOurInit, FreesOurs]
)


def make(kind=MTMDChatHandler):
    return kind(models.tiny_vision().mmproj)


@every_kind
@pytest.mark.parametrize("ending", ["close", "del"])
def test_one_handler_over_several_loads(kind, ending, events):
    handler, expected, answers = make(kind), [], set()
    for _ in range(3):
        llm = load(chat_handler=handler)
        answers.add(answer(llm, PICTURE))
        answers.add(answer(llm, PICTURE))
        assert handler.mtmd_ctx
        expected += life_of(llm.model)
        if ending == "close":
            llm.close()
        else:
            del llm
        assert handler.mtmd_ctx is None
        assert events == expected
    assert len(answers) == 1


@every_kind
@pytest.mark.parametrize("first", [0, 1])
def test_one_handler_on_two_live_models(kind, first, events):
    handler = make(kind)
    both = [load(chat_handler=handler) for _ in range(2)]
    (expected,) = {answer(llm, PICTURE) for llm in both}
    going, staying = both[first], both[1 - first]
    addresses = [going.model, staying.model]
    going.close()
    assert live_handles()["projector"] == 1
    assert not [event for event in events if event[0] == "freed" and event[2] == staying.model]
    assert answer(staying, PICTURE) == expected
    staying.close()
    assert handler.mtmd_ctx is None
    # What a subclass put on the handler's stack waits for the last model.
    in_order = sorted if kind in (OwnPointer, WithoutOurInit) else list
    for model in addresses:
        assert in_order(event for event in events if event[2] == model) == in_order(life_of(model))
    assert len(events) == 6


@every_kind
def test_the_three_ways_to_close_in_any_order(kind, events):
    handler = make(kind)
    for order in itertools.permutations(range(3)):
        llm = load(chat_handler=handler)
        chat(llm, PICTURE, max_tokens=1)
        expected, closers = life_of(llm.model), [llm.close, handler.close, handler._exit_stack.close]
        for index in order:
            closers[index]()
        assert events == expected
        events.clear()


@every_kind
def test_a_closed_handler_loads_again_for_the_same_model(kind):
    with load(chat_handler=make(kind)) as llm:
        expected = answer(llm, PICTURE)
        llm.chat_handler._exit_stack.close()
        assert live_handles()["projector"] == 0
        assert answer(llm, PICTURE) == expected


@every_kind
def test_a_projector_loaded_before_the_first_call(kind, events):
    handler, expected = make(kind), []
    for _ in range(2):
        with load(chat_handler=handler) as llm:
            handler._init_mtmd_context(llm)
            assert answer(llm, PICTURE)
            expected += life_of(llm.model)
        assert (events, handler.mtmd_ctx) == (expected, None)


def test_a_handler_assigned_after_construction_and_then_replaced(events):
    with load(chat_handler=None) as llm:
        llm.chat_handler = make()
        expected = answer(llm, PICTURE)
        llm.chat_handler = make()
        assert live_handles()["projector"] == 0
        assert answer(llm, PICTURE) == expected
        life = life_of(llm.model)
    assert events == life[:2] + life


def test_a_stream_outlives_its_handler_but_not_its_projector():
    with load(chat_handler=None) as llm:
        assert len(list(make()(llama=llm, messages=PICTURE, stream=True, max_tokens=4, temperature=0))) > 4
        llm.chat_handler = make()
        stream = chat(llm, user(part(noise(1))), stream=True)
        llm.chat_handler.close()
        with pytest.raises(ClosedError):
            list(stream)
        assert answer(llm, PICTURE)


def test_a_subclasses_resources_unwind_once_before_the_last_model(events):
    class Own(MTMDChatHandler):
        def __init__(self, path):
            super().__init__(path)
            self._exit_stack.callback(events.append, "unwound")

    handler = make(Own)
    with load(chat_handler=handler) as last:
        with load(chat_handler=handler) as first:
            chat(first, PICTURE), chat(last, PICTURE)
        assert "unwound" not in events
        model = last.model
    handler.close()
    assert events[-2:] == ["unwound", ("freed", "model", model)]


def test_a_pointer_that_a_subclass_made_is_never_freed_by_us(events):
    class Keeps(OwnPointer):
        def free(self):
            pass

    with load(chat_handler=make(Keeps)) as llm:
        chat(llm, PICTURE)
        handler, pointer, (made, _, model_freed) = llm.chat_handler, llm.chat_handler.mtmd_ctx, life_of(llm.model)
    assert (events, handler.mtmd_ctx) == ([made, model_freed], None)
    mtmd_cpp.mtmd_free(pointer)


def test_a_handler_of_another_class_keeps_its_resources():
    class Custom:
        def __init__(self):
            self.closed, self._exit_stack = [], ExitStack()
            self._exit_stack.callback(self.close)

        def close(self):
            self.closed.append(True)

        def __call__(self, *, llama, **_):
            return llama.create_completion("hi", max_tokens=1)

    handler = Custom()
    with load(chat_handler=handler) as llm:
        chat(llm, user("hi"))
    assert handler.closed == []


def test_a_shared_handler_keeps_no_model_alive():
    handler = make()
    llm = load(chat_handler=handler)
    chat(llm, PICTURE)
    reference = weakref.ref(llm)
    del llm
    assert reference() is None
    assert not any(live_handles().values())


def test_a_projector_that_fails_to_load(tmp_path):
    (tmp_path / "empty.gguf").touch()
    (tmp_path / "cut.gguf").write_bytes(Path(models.tiny_vision().mmproj).read_bytes()[:-2000])
    for bad in (tmp_path / "empty.gguf", tmp_path / "cut.gguf", models.tiny(), models.smolvlm().mmproj):
        with load(chat_handler=MTMDChatHandler(bad)) as llm:
            for _ in range(2):
                with pytest.raises(ModelLoadError):
                    chat(llm, PICTURE)
                assert (llm.chat_handler.mtmd_ctx, live_handles()["projector"]) == (None, 0)
            llm.chat_handler.clip_model_path = models.tiny_vision().mmproj
            assert answer(llm, PICTURE)


def test_a_closed_model_gets_no_new_projector():
    with load() as llm:
        handler = llm.chat_handler
    with pytest.raises(ClosedError):
        handler(llama=llm, messages=PICTURE)
    assert handler.mtmd_ctx is None


def test_the_example(tmp_path):
    noise().save(tmp_path / "photo.jpg")
    code = "import runpy, sys; del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
    example = ROOT / "examples" / "load_answer_unload.py"
    lines = run_python(code, example, *models.tiny_vision(), *[tmp_path / "photo.jpg"] * 2).stdout.splitlines()
    assert lines[0] == lines[2]
    assert lines[1] == lines[3] == "native objects alive: 0"
