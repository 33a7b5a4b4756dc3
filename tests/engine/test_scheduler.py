"""The scheduler does no native work, so these tests need no model."""

import numpy as np

from llama_cpp._call import Call
from llama_cpp._engine.adapters import Adapters
from llama_cpp._engine.prompt import MediaSpan
from llama_cpp._engine.request import Policy, Reading, Request
from llama_cpp._engine.scheduler import PATIENCE_SECONDS, Scheduler
from llama_cpp._engine.sequence import Sequence


def submit(scheduler, tokens, spans=(), adapters=""):
    request = Request(np.array(tokens), list(spans), 1024, Adapters(adapters), Call(), Policy())
    request.reader.state, request.reader.paused_at = Reading.STANDING_BY, 0.0
    scheduler.waiting.append(request)
    return request


def admit(scheduler, caller, now=0.0):
    placements = []
    while placement := scheduler.next_placement(caller, now):
        scheduler.place(placement.request, placement.sequence)
        placements.append(placement)
    return placements


def evaluate(request, count):
    request.sequence.append(request.ids[request.sequence.n :][:count])


def scheduler_of(n_parallel, n_ctx=1024):
    return Scheduler(n_parallel, n_ctx, 512, shares_cells=True)


def test_a_long_prompt_is_sliced_beside_a_running_stream():
    scheduler = scheduler_of(2)
    stream, long = submit(scheduler, [1, 2, 3]), submit(scheduler, [7] * 900)
    admit(scheduler, stream)
    assert scheduler.plan(stream).tokens == [(stream, 3), (long, 509)]
    evaluate(stream, 2)
    assert scheduler.plan(stream).tokens == [(stream, 1), (long, 256)]


def test_requests_wait_in_order_when_the_cells_would_run_out():
    scheduler = scheduler_of(3, n_ctx=256)
    first, _, _ = (submit(scheduler, [token] * length) for token, length in [(1, 200), (2, 100), (3, 5)])
    assert [placement.request for placement in admit(scheduler, first)] == [first]
    scheduler.retire(first, 1.0)
    assert len(admit(scheduler, first)) == 2


def test_a_common_prefix_is_awaited_and_then_borrowed():
    scheduler = scheduler_of(2)
    first, second = submit(scheduler, [5] * 100 + [1]), submit(scheduler, [5] * 100 + [2])
    assert len(admit(scheduler, first)) == 1
    evaluate(first, 101)
    assert admit(scheduler, first) == [(second, scheduler.sequences[1], first.sequence)]


def test_a_paused_request_of_another_thread_keeps_its_sequence_for_a_moment():
    scheduler = scheduler_of(1)
    paused = submit(scheduler, [1])
    admit(scheduler, paused)
    paused.reader.state, newcomer = Reading.PAUSED, submit(scheduler, [2])
    assert scheduler.next_placement(newcomer, 0.0).sequence is paused.sequence
    newcomer.reader.thread += 1
    assert scheduler.next_placement(newcomer, PATIENCE_SECONDS / 2) is None
    assert scheduler.next_placement(newcomer, PATIENCE_SECONDS * 2).sequence is paused.sequence


def test_victims_are_idle_sequences_then_the_newest_request_and_never_the_last():
    scheduler = scheduler_of(3)
    done, old, new = (submit(scheduler, [token] * 4) for token in range(3))
    admit(scheduler, old)
    evaluate(done, 4)
    idle = done.sequence
    scheduler.retire(done, 1.0)
    assert scheduler.victim() is idle
    idle.forget_from(0)
    assert scheduler.victim() is new.sequence
    scheduler.suspend(new)
    assert scheduler.victim() is None
    assert admit(scheduler, old) == []


def test_one_batch_never_mixes_adapters_and_each_gets_a_turn():
    scheduler = scheduler_of(2)
    requests = [submit(scheduler, [1], adapters=tag) for tag in "ab"]
    admit(scheduler, requests[0])
    plans = [scheduler.plan(requests[0]).tokens for _ in range(20)]
    assert {len(plan) for plan in plans} == {1}
    assert {plan[0][0] for plan in plans} == set(requests)


def test_text_stops_at_media_which_is_then_planned_whole():
    scheduler = scheduler_of(1)
    request = submit(scheduler, [1, 2, -5, -6, 3], [MediaSpan(2, 2, 2)])
    admit(scheduler, request)
    assert scheduler.plan(request) == ([(request, 2)], None)
    evaluate(request, 2)
    assert scheduler.plan(request) == ([], request)


def test_a_later_picture_does_not_slip_in_between_the_tiles_of_an_earlier_one():
    scheduler = scheduler_of(2)
    first = submit(scheduler, [-1, 2, -3, 4], [MediaSpan(0, 1, 1), MediaSpan(2, 1, 1)])
    second = submit(scheduler, [-5, 6], [MediaSpan(0, 1, 1)])
    admit(scheduler, first)
    order = []
    for _ in range(4):
        order.append(scheduler.plan(first).media)
        evaluate(first, 1)
    assert order == [first, None, first, second]


def test_the_first_answer_goes_ahead_of_later_pictures_for_as_long_as_its_own_took_and_then_shares_the_time():
    scheduler = scheduler_of(2)
    first, second = (submit(scheduler, [-token, token], [MediaSpan(0, 1, 1)]) for token in (1, 2))
    admit(scheduler, first)
    evaluate(first, 1)

    def tokens_before_the_next_tile():
        count = 0
        while scheduler.plan(first) == ([(first, 1)], None):
            scheduler.spent_on_text(0.25)
            count += 1
        assert scheduler.plan(first).media is second
        return count

    for _ in range(3):
        scheduler.spent_on_media(first, 2.0)
    assert tokens_before_the_next_tile() == 24
    scheduler.spent_on_media(second, 2.0)
    assert tokens_before_the_next_tile() == 8


def test_the_other_answers_wait_for_each_other_to_run_in_batches():
    scheduler = scheduler_of(3)
    first, second, third = (submit(scheduler, [-token, token], [MediaSpan(0, 1, 1)]) for token in (1, 2, 3))
    admit(scheduler, first)
    scheduler.retire(first, 1.0)
    evaluate(second, 1)
    scheduler.spent_on_media(second, 2.0)
    assert scheduler.plan(second) == ([(second, 1)], third)


def test_later_requests_never_hold_back_a_picture():
    scheduler = scheduler_of(2)
    picture, stream = submit(scheduler, [-1, 2], [MediaSpan(0, 1, 1)]), submit(scheduler, [3])
    admit(scheduler, picture)
    scheduler.spent_on_media(picture, 2.0)
    assert scheduler.plan(picture) == ([(stream, 1)], picture)


def test_cells_and_positions_are_counted_apart():
    sequence = Sequence(0, 64)
    sequence.take_over(np.arange(40, dtype=np.intc), [MediaSpan(3, 16, 4), MediaSpan(21, 9, 3)], "")
    assert [sequence.position(n) for n in (3, 19, 21, 30, 40)] == [3, 7, 9, 12, 22]
    assert [sequence.cells_below(position) for position in (3, 4, 7, 9, 10, 22)] == [3, 19, 19, 21, 30, 40]
    assert [sequence.whole(n) for n in (3, 4, 18, 19)] == [3, 3, 3, 19]
