"""The rules of trials, in a real Redis."""

import random
from dataclasses import replace

import pytest

from graphkiln.pipeline.trials import Trial
from graphkiln.tasks.records import roster, rules
from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.records.jobs import Awaited, Event, Failure, Job, count_states
from graphkiln.tasks.records.queues import Worker, is_trial, queue_of, why_unserved
from tests.desk import SPEC, Desk

STAGES = ["search", "build"]


@pytest.fixture
def desk(ledger):
    return Desk(ledger)


def wanted(keys, on=None):
    return [Awaited(key, Trial("f", {"key": key, "none": []}), on) for key in keys]


def suspend(desk, batch, keys, priority="normal", on=None):
    """Start a job that waits for some trials, and return the messages that this sends."""
    desk.open(batch, [batch], priority, stages=STAGES)
    desk.records.suspend(desk.claim(desk.messages.pop(), targets=["arm"]), wanted(keys, on))
    return sent(desk)


def sent(desk):
    messages, desk.messages[:] = list(desk.messages), []
    return messages


def progress(desk, batch):
    job, summary = desk.records.job(batch, 0), desk.records.summary(batch)
    assert (summary.trials_done, summary.trials_asked) == (job.trials_done, job.trials_asked)
    return job.state, job.trials_done, job.trials_asked


def leftovers(desk):
    names = ("leases", "outbox", "line:*", "load:*", "trials", "trial calls", "awaited:*")
    return [key for name in names for key in desk.records.redis.keys(PREFIX + name)]


def test_two_jobs_hold_no_slot_while_they_wait_and_share_a_trial(desk):
    b, a = suspend(desk, "one", "ba")
    (c,) = suspend(desk, "two", "ac")
    assert not desk.records.holds_jobs("w")
    lease = desk.claim(a)
    assert lease.work.trial == ("a", wanted("a")[0].trial) and desk.claim(a) is None
    assert desk.records.job_of("a") == "one/0"
    desk.commit(a, lease)
    assert progress(desk, "one") == progress(desk, "two") == ("running", 1, 2)
    desk.commit(c, desk.claim(c))
    assert [(m.job, m.stage, m.priority) for m in sent(desk)] == [("two/0", 0, 0)]
    assert desk.records.depths() == {"graphkiln.v1.search": 2}
    assert [event.what for event in desk.records.events("two", 0)] == ["trials"]
    assert b.job == "b"


def test_a_trial_has_the_priority_of_the_most_urgent_job_that_wants_it(desk):
    (low,) = suspend(desk, "low", "a", "low")
    desk.open("normal", "n")
    (normal,) = sent(desk)
    (high,) = suspend(desk, "high", "a", "high")
    assert high.priority < normal.priority < low.priority
    assert desk.claim(low) is None and desk.claim(high)


def test_an_urgent_job_behind_an_identical_one_lends_its_priority_to_that_one_s_trials(desk):
    (low,) = suspend(desk, "low", "a", "low")
    desk.open("high", ["low"], "high", stages=STAGES)
    (urgent,) = sent(desk)
    assert desk.claim(urgent) is None
    (raised,) = sent(desk)
    assert (raised.job, raised.priority) == ("a", urgent.priority)
    assert desk.claim(low) is None
    desk.commit(raised, desk.claim(raised))
    desk.records.suspend(desk.claim(desk.messages.pop()), wanted("b"))
    assert [message.priority for message in sent(desk)] == [urgent.priority]


def test_cancelling_stops_the_trials_that_no_other_job_wants(desk):
    own, shared, queued = suspend(desk, "one", "abc")
    suspend(desk, "two", "b")
    leases = desk.claim(own), desk.claim(shared)
    desk.records.cancel("one")
    assert [*map(desk.records.renew, leases)] == [False, True]
    assert desk.claim(queued) is None
    assert progress(desk, "one") == ("cancelled", 0, 0)
    desk.records.cancel("two")
    assert not leftovers(desk)


def test_a_trial_that_breaks_one_job_s_limit_runs_again_for_the_next(desk):
    (message,) = suspend(desk, "strict", "a")
    suspend(desk, "lax", "a")
    desk.records.fail(desk.claim(message), Failure("search", "Slow.", kind="time"), Event(0, "x"))
    assert desk.states("strict") + desk.states("lax") == ["failed", "running"]
    assert desk.claim(desk.messages[-1])
    assert desk.records.job_of("a") == "lax/0"


def test_a_worker_lost_with_many_trials_costs_the_job_no_try(desk):
    for message in suspend(desk, "b", "abcdefgh"):
        desk.claim(message)
    desk.recover(expire=True)
    for message in sent(desk):
        desk.commit(message, desk.claim(message))
    assert progress(desk, "b") == ("queued", 8, 8)
    assert desk.records.job("b", 0).attempts == 1


@pytest.mark.parametrize("kind", [*rules.RETRIES, "time"])
def test_redis_and_python_treat_a_failing_trial_alike(desk, kind):
    job, setbacks = Job(0, SPEC, "running"), {}
    desk.messages += suspend(desk, "b", "a")
    while job.state == "running":
        if desk.records.redis.zadd(f"{PREFIX}outbox", {"a": 0}, xx=True, ch=True):  # End its pause.
            desk.recover()
        failure = Failure("search", "It broke.", kind=kind)
        desk.records.fail(desk.claim(desk.messages[-1]), failure, Event(0, "x"))
        rules.record_trial_failure(failure, setbacks, job, [])
        kept = desk.records.job("b", 0)
        assert (kept.state, kept.error, kept.attempts) == (job.state, job.error, job.attempts)


def test_a_search_keeps_to_one_kind_of_cpu_and_starts_over_if_that_is_gone(desk):
    (timed,) = suspend(desk, "b", "a", on="kind")
    assert timed.queues == ["graphkiln.v1.search.kind"]
    assert desk.records.backlog() == {"arm": 1}
    desk.commit(timed, desk.claim(timed))
    lease = desk.claim(desk.messages.pop(), targets=["arm"], cpu="other")
    assert lease.work.cpu == "kind"
    for _ in range(3):
        desk.records.suspend(lease, wanted("b", lease.work.cpu))
        desk.records.redis.delete(*desk.records.redis.keys(f"{PREFIX}served:*"))  # As in a minute.
        desk.recover()
        if lease := desk.claim(desk.messages[-1], targets=["arm"], cpu="other"):
            assert lease.work.cpu == "other"
    assert desk.records.job("b", 0).error.kind == "cpu"
    assert not leftovers(desk)


@pytest.mark.parametrize(
    ("stages", "cpu"), [(["search"], "other"), (["search", "measure"], "kind")]
)
def test_a_model_is_measured_on_its_search_s_cpu_only_if_one_takes_that_stage(desk, stages, cpu):
    searcher = Worker("w", 1, "0", "v1", "store", stages, ["arm"], 1, 100, 0, cpu="kind")
    roster.announce(desk.records, searcher)
    desk.open("b", "a", stages=[*STAGES, "measure"])
    for _ in STAGES:
        desk.commit(desk.messages[-1], desk.claim(desk.messages[-1], targets=["arm"]))
    assert desk.claim(desk.messages[-1], targets=["arm"], cpu="other").work.cpu == cpu
    assert desk.records.job("b", 0).cpu == "kind"  # Its plan is kept under that.


@pytest.mark.parametrize("stages", [["search"], ["search", "tune"]])
def test_a_tuning_s_trials_go_to_the_searchers_if_no_tuner_has_their_cpu(desk, stages):
    searcher = Worker("w", 1, "0", "v1", "store", stages, ["arm"], 1, 100, 0, cpu="kind")
    roster.announce(desk.records, searcher)
    desk.open("b", "a", stages=["search", "tune", "build"])
    desk.commit(desk.messages[-1], desk.claim(desk.messages[-1], targets=["arm"]))
    lease = desk.claim(desk.messages[-1], targets=["arm"], cpu="other")
    desk.records.suspend(lease, wanted("t", lease.work.cpu))
    assert desk.messages[-1].queues == [f"graphkiln.v1.{stages[-1]}.kind"]
    assert desk.claim(desk.messages[-1]).work.stage == "tune"


def test_a_job_that_starts_over_on_another_cpu_drops_what_was_found_of_its_first_model(desk):
    desk.open("b", "a", stages=["compare"], speed={"ms": 1}, choices={"gemm": "strassen"})
    desk.records.fail(
        desk.claim(desk.messages[-1]), Failure("compare", "", kind="cpu"), Event(0, "")
    )
    job = desk.records.job("b", 0)
    assert (job.state, job.speed, job.choices) == ("queued", None, None)


def test_a_stage_and_its_trials_go_only_to_a_worker_with_their_extra(desk):
    desk.open("b", "a", stages=STAGES, extras={"search": ["torch"]})
    (message,) = sent(desk)
    assert message.queues == ["graphkiln.v1.search+torch", "graphkiln.v1.build"]
    assert message.queues[0] == queue_of(desk.records.summary("b"), desk.records.job("b", 0))
    desk.records.suspend(desk.claim(message), wanted("a", "arm"))
    plain = Worker("w", 1, "0", "v1", "store", STAGES, ["arm"], 1, 100, 0)
    able = replace(plain, extras=["torch"])
    for queue in (message.queues[0], *desk.messages[0].queues):
        assert queue in able.queues and queue not in plain.queues
        assert "graphkiln[torch]" in why_unserved(queue, [plain])
        assert why_unserved(queue, [plain, able]) is None
    desk.claim(desk.messages[0])
    roster.announce(desk.records, able)
    assert roster.list_workers(desk.records)[0].jobs == ["b/0"]


@pytest.mark.parametrize("seed", range(3))
def test_every_search_ends_whatever_befalls_its_trials(desk, seed):
    chance, held, stored = random.Random(seed), [], set()
    for batch, priority in {"one": "low", "two": "high"}.items():
        desk.open(batch, [f"{batch}{n}" for n in range(6)], priority)

    def finish(message, lease):
        if is_trial(message.job):
            stored.add(message.job)
        elif missing := {*map(str, random.Random(lease.job).sample(range(40), 8))} - stored:
            return desk.records.suspend(lease, wanted(sorted(missing)[:5]))
        return desk.commit(message, lease)

    for _ in range(400):
        luck = chance.random()
        if luck < 0.5 and desk.messages:
            message = desk.messages.pop(chance.randrange(len(desk.messages)))
            desk.messages += [message] * (chance.random() < 0.1)
            if chance.random() > 0.05 and (lease := desk.claim(message, chance.choice("uvw"))):
                held.append((message, lease))
        elif luck < 0.95 and held:
            message, lease = held.pop(chance.randrange(len(held)))
            finish(message, lease) if chance.random() > 0.2 else desk.crash(lease)
        elif luck > 0.98:
            chance.choice([desk.records.cancel, desk.records.retry])("two")
        elif luck > 0.97:
            desk.records.release("u", blame=False)
        elif luck > 0.96:
            desk.recover(expire=True)
    while desk.records.open_batches():
        desk.recover(expire=True)
        while desk.messages:
            if lease := desk.claim(message := desk.messages.pop()):
                finish(message, lease)
    for batch in ("one", "two"):
        summary, jobs = desk.records.summary(batch), desk.records.jobs(batch)
        assert summary.counts == count_states(jobs)
        assert summary.trials_asked == summary.trials_done == sum(job.trials_done for job in jobs)
    assert "succeeded" in desk.states("one")
    assert not leftovers(desk)
