import math

from hypothesis import given
from hypothesis import strategies as st

from control_plane.scheduling.admission.request import QueuedRequest
from control_plane.scheduling.admission.routing import ReplicaLoad, RetryBudget, choose_replica
from control_plane.scheduling.control.observations import RequestRecord
from control_plane.scheduling.control.traffic import TunedCapacity, replicas_for


def chat(prompt_tokens, priority=1, **more):
    return QueuedRequest(
        "a",
        1,
        priority,
        0,
        prompt_tokens,
        50,
        streams=True,
        first_output_target_s=0.5,
        tpot_target_s=0.1,
        **more,
    )


def loaded(*requests, limit_rows=8, answered=False):
    load = ReplicaLoad(limit_rows)
    for request in requests:
        load.add(request, 0)
        if answered:
            load.answered(request, 0)
    return load


def test_work_counts_and_not_requests():
    loads = [
        loaded(QueuedRequest("a", 1, 1, 0, 500)),
        loaded(*(QueuedRequest("a", 1, 1, 0, 10) for _ in range(3))),
    ]
    assert choose_replica(loads, QueuedRequest("a", 1, 1, 0, 10), 0, generates=False) == 1


def test_a_waiting_prompt_weighs_more_than_several_streams():
    loads = [loaded(chat(400)), loaded(chat(400), chat(400), chat(400), answered=True)]
    assert choose_replica(loads, chat(100), 0, generates=True) == 1


def test_a_less_urgent_prompt_is_not_in_the_way():
    assert (
        choose_replica([loaded(chat(100)), loaded(chat(2000, priority=3))], chat(100), 0, generates=True) == 1
    )


def test_a_conversation_stays_with_its_prefix_until_that_replica_is_busier_than_the_saving():
    home, away = loaded(first := chat(300, prefix_keys=(1, 2, 3))), loaded()
    home.remove(first)
    home.add(chat(200), 0)
    turn = chat(400, prefix_keys=(1, 2, 3, 4))
    assert choose_replica([away, home], turn, 0, generates=True) == 1
    home.add(chat(200), 0)
    assert choose_replica([away, home], turn, 0, generates=True) == 0


@given(
    st.lists(st.integers(1, 6), min_size=1, max_size=5),
    st.lists(st.integers(1, 3000), max_size=40),
    st.booleans(),
)
def test_no_replica_passes_its_limit_while_another_has_room(limits, prompts, generates):
    loads, placed = [ReplicaLoad(rows) for rows in limits], []
    for now, tokens in enumerate(prompts[: sum(limits)]):
        request = chat(tokens, prefix_keys=(7,))
        placed.append((load := loads[choose_replica(loads, request, now, generates=generates)], request))
        load.add(request, now)
        assert load.rows <= load.limit_rows
    for load, request in placed:
        load.remove(request)
    assert all(load.cost(chat(10), math.inf, generates=generates) == 10 / load.limit_rows for load in loads)


def test_idle_replicas_take_turns():
    loads, chosen = [ReplicaLoad(4) for _ in range(3)], []
    for now in range(6):
        chosen.append(choose_replica(loads, request := chat(0.1 + now), now, generates=True))
        loads[chosen[-1]].add(request, now)
        loads[chosen[-1]].remove(request)
    assert chosen == [0, 1, 2, 0, 1, 2]


def test_in_a_long_outage_retries_are_a_fifth_of_the_traffic():
    budget = RetryBudget()
    for _ in range(50_000):
        budget.earn()
        if not budget.is_spent:
            budget.spend()
    assert 10_990 <= budget.spent <= 11_000


def test_the_replicas_needed_follow_the_rate_the_lengths_and_what_is_shed():
    done = RequestRecord(0, 0.5, "chat", "ok", True, prompt_tokens=100, output_tokens=25, replica="a")
    done = done._replace(latency_s=0.5)
    shed = RequestRecord(0, 0, "chat", "would_miss", False)
    assert replicas_for([done] * 80, 10, TunedCapacity(5, (100, 25)), 8, 1) == 2
    assert replicas_for([done] * 80, 10, TunedCapacity(5, (25, 25)), 8, 1) == 4
    assert replicas_for([done] * 128, 10, None, 8, 1) == 1
    assert replicas_for([done, shed] * 8, 10, None, 8, 2) == 5
    assert replicas_for([], 10, None, 8, 2) == 0


def test_waits_that_were_given_up_add_up_to_a_silence_which_any_answer_ends():
    load, request = ReplicaLoad(8), QueuedRequest("tenant", 1, 1, 0, 1)
    for at in (10, 20, 30):
        load.add(request, at)
        load.remove(request, abandoned_at=at + 1)
    assert load.silent_s(100) == 3
    load.add(request, 200)
    assert load.silent_s(202) == 5
    load.answered(request, 203)
    assert load.silent_s(204) == 1
