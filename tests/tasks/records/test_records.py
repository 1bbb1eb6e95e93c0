"""The job rules, in a real Redis. The tests carry, lose and repeat the messages."""

import random
import time
from dataclasses import replace

import pytest

from graphkiln.runtime.errors import RequestError, UnreachableError
from graphkiln.tasks.records import roster, rules
from graphkiln.tasks.records.broker import PREFIX
from graphkiln.tasks.records.jobs import (
    Event,
    Failure,
    Job,
    Summary,
    count_states,
)
from graphkiln.tasks.records.queues import Worker
from tests.desk import ENDS, SPEC, Desk


@pytest.fixture
def desk(ledger):
    return Desk(ledger)


def test_a_stage_is_claimed_once_and_only_by_its_own_compiler(desk):
    desk.open("b", "a")
    (message,) = desk.messages
    assert desk.claim(message, compiler="v2") is None
    assert desk.claim(message).work.spec == replace(SPEC, needs=[])
    assert desk.claim(message) is None


def test_a_worker_whose_lease_was_reaped_is_fenced_out(desk):
    desk.open("b", "a")
    first = desk.messages.pop()
    stale = desk.claim(first)
    desk.recover()
    assert not desk.messages
    desk.recover(expire=True)
    fresh = desk.claim(desk.messages.pop(), "other")
    assert not desk.records.renew(stale) and not desk.commit(first, stale)
    assert desk.records.renew(fresh)


@pytest.mark.parametrize("gap", [19, -3600])
def test_no_lease_is_reaped_just_after_an_outage_or_a_jump_of_the_clock(desk, gap):
    desk.open("b", "a")
    lease, redis = desk.claim(desk.messages.pop()), desk.records.redis
    redis.zadd(f"{PREFIX}leases", {lease.job: 0})
    redis.set(f"{PREFIX}last sweep", redis.time()[0] - gap)
    assert desk.records.recover()
    assert desk.states("b") == ["queued"]
    assert desk.records.renew(lease)
    assert desk.states("b") == ["running"]


def test_every_queued_job_is_counted_wherever_it_waits(desk):
    desk.open("b", [0, 0, *range(2, 100)])
    assert desk.records.depths() == {"graphkiln.v1.check": 100}
    first, same, third, fourth = desk.messages[:4]
    desk.commit(first, desk.claim(first))
    desk.claim(same)
    desk.claim(third)
    desk.records.fail(desk.claim(fourth), Failure("check", "", kind="store"), Event(0, "x"))
    assert desk.records.depths() == {"graphkiln.v1.check": 98, "graphkiln.v1.preprocess": 1}
    assert desk.records.summary("b").counts["queued"] == 99


def test_jobs_that_fail_at_submission_count_as_ended(desk):
    unread = [Job(n, SPEC, "failed", error=Failure("source", "Missing.")) for n in range(3)]
    desk.records.open_batch(Summary("b", "m.yaml", "v1", 0), [*unread, Job(3, SPEC, identity="a")])
    for _ in range(3):
        desk.crash(desk.claim(desk.messages.pop()))
    assert desk.records.metrics()["jobs:failed"] == 4


def test_a_job_that_keeps_losing_workers_is_quarantined(desk):
    desk.open("b", "a")
    while desk.messages:
        desk.claim(desk.messages.pop())
        desk.recover(expire=True)
    (job,) = desk.records.jobs("b")
    assert (job.state, job.error.kind, job.attempts) == ("failed", "worker", 5)


def test_a_lost_message_is_sent_again_after_two_rounds(desk):
    desk.open("b", "a")
    lost = desk.messages.pop()
    desk.recover()
    assert not desk.messages
    desk.recover()
    assert desk.messages == [lost]


def test_a_large_batch_offers_a_window_and_a_small_one_goes_before_it(desk):
    desk.open("large", range(1000))
    assert len(desk.messages) == 64
    desk.claim(desk.messages[0])
    assert len(desk.messages) == 65
    large = desk.messages[-1].priority
    for priority in ("high", "normal", "low"):
        desk.open(priority, [priority], priority)
    high, normal, low = (message.priority for message in desk.messages[-3:])
    assert 0 < high < normal < large < low


def test_an_identical_job_waits_and_takes_over_if_the_first_is_cancelled(desk):
    desk.open("first", "a")
    desk.open("second", "a")
    assert desk.claim(desk.messages.pop(0))
    assert desk.claim(desk.messages.pop(0)) is None
    assert not desk.messages
    desk.records.cancel("first")
    desk.drain()
    assert desk.states("first") + desk.states("second") == ["cancelled", "succeeded"]


def test_a_worker_takes_no_more_than_its_memory_holds(desk):
    desk.open("b", "abc", memory=60)
    first, second, third = desk.messages
    assert desk.claim(first)
    assert desk.claim(second) is None
    assert desk.claim(third, "other")
    assert desk.states("b") == ["running", "queued", "running"]


def announce_arm_worker(desk):
    worker = Worker("arm", 1, "0", "v1", "store", ["verify"], ["arm"], 1, 100, 0)
    roster.announce(desk.records, worker)


def test_a_verification_goes_to_a_worker_of_its_target_that_came_after_the_submission(desk):
    desk.open("b", "a")
    verification = desk.build()
    announce_arm_worker(desk)
    assert desk.claim(verification) is None
    desk.recover()
    assert desk.messages[-1].queues == ["graphkiln.v1.verify.arm"]
    assert desk.claim(desk.messages[-1], "arm", targets=["arm"])


def test_a_model_that_needs_only_its_target_s_base_is_run_by_a_worker_of_the_base(desk):
    announce_arm_worker(desk)
    spec = replace(SPEC, options={"target": "arm+bf16"})
    desk.records.open_batch(
        Summary("b", "m.yaml", "v1", 0), [Job(0, spec, identity="a", built_for="arm")]
    )
    assert desk.claim(desk.build()) is None
    assert desk.records.backlog() == {"arm": 1}
    assert desk.messages[-1].queues == ["graphkiln.v1.verify.arm"]
    assert desk.claim(desk.messages[-1], "arm", targets=["arm"]).work.cpu == "kind"


def test_a_verification_does_not_wait_for_a_worker_that_has_gone_for_good(desk):
    announce_arm_worker(desk)
    desk.open("b", "a")
    assert desk.claim(desk.build()) is None
    desk.records.redis.delete(f"{PREFIX}served:graphkiln.v1.verify.arm")  # As it does in a minute.
    desk.recover()
    assert desk.messages[-1].queues == ["graphkiln.v1.verify"]
    assert desk.claim(desk.messages[-1])


def test_another_compiler_adopts_jobs_from_every_place_and_starts_them_over(desk):
    desk.open("b", [0, 0, *range(2, 100)])
    first, same, third = desk.messages[:3]
    held, _ = desk.claim(first), desk.claim(same)
    desk.commit(third, desk.claim(third))
    desk.messages.clear()
    assert desk.adopt("b", "v2", [f"new{index}" for index in range(100)]) == 100
    assert not desk.records.renew(held) and desk.claim(first, compiler="v2") is None
    assert {(m.stage, m.queues[0]) for m in desk.messages} == {(0, "graphkiln.v2.check")}
    assert desk.claim(desk.messages[-1]) is None
    desk.drain(compiler="v2")
    assert desk.states("b") == ["succeeded"] * 100
    assert not desk.records.redis.keys(f"{PREFIX}building")


def test_the_messages_of_a_cancelled_batch_go_even_if_no_worker_takes_them(desk):
    desk.open("b", range(2500))
    desk.records.redis.lpush("graphkiln.v1.check:3", "message")
    assert desk.records.cancel("b") == 2500
    desk.recover()
    assert not desk.records.redis.keys("graphkiln.*")
    assert desk.records.summary("b").counts == count_states(desk.records.jobs("b"))
    assert [event.what for event in desk.records.events("b", 2499)] == ["cancelled"]
    assert all(desk.records.redis.ttl(key) > 0 for key in desk.records.redis.keys("*batch:b*"))


def test_highlights_are_the_failed_the_running_and_one_unverified_job_for_each_reason(desk):
    misleading = 'Its "state":"failed", "so"}'
    jobs = [
        Job(0, SPEC, identity="a"),
        Job(1, SPEC, identity="b"),
        Job(2, SPEC, "failed", error=Failure("source", misleading)),
        Job(3, SPEC, "succeeded", verified=True),
        *(
            Job(n, SPEC, "succeeded", unverified=misleading if n < 6 else "No.")
            for n in range(4, 8)
        ),
    ]
    desk.records.open_batch(Summary("b", "m.yaml", "v1", 0), jobs)
    desk.claim(desk.messages[1])
    assert [job.index for job in desk.records.highlights("b")] == [1, 2, 4, 6]


def test_the_names_in_a_plan_neither_hide_a_job_nor_make_it_a_highlight(desk):
    plan = {"state": "int8", "unverified": "fp32", "unmeasured": "bf16"}
    jobs = [Job(0, SPEC, identity="a", plan=plan), Job(1, SPEC, "succeeded", plan=plan)]
    desk.records.open_batch(Summary("b", "m.yaml", "v1", 0), jobs)
    desk.claim(desk.messages[0])
    assert [job.index for job in desk.records.highlights("b")] == [0]


def test_a_submitter_that_dies_leaves_no_batch(desk, monkeypatch):
    monkeypatch.setattr(desk.records, "_call", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        desk.open("b", range(10))
    assert desk.records.batches(10) == []
    assert all(desk.records.redis.ttl(key) > 0 for key in desk.records.redis.keys(f"{PREFIX}*"))


def test_records_expire_once_the_batch_has_ended(desk, monkeypatch):
    monkeypatch.setenv("GRAPHKILN_KEEP", "1s")
    desk.open("b", "a")
    assert desk.records.redis.ttl(f"{PREFIX}batch:b") == -1
    desk.drain()
    time.sleep(1.1)
    desk.recover()
    with pytest.raises(RequestError, match="no batch"):
        desk.records.jobs("b")
    assert not desk.records.redis.keys("*batch*")


def test_the_farm_goes_on_if_a_running_batch_is_deleted_by_hand(desk):
    desk.open("gone", "abc")
    desk.open("same", "a")
    desk.claim(desk.messages[0])
    desk.claim(desk.messages[-1])
    desk.messages.clear()
    desk.records.redis.delete(*desk.records.redis.keys("*batch:gone*"))
    for _ in range(3):
        desk.recover(expire=True)
    desk.drain()
    assert desk.states("same") == ["succeeded"]


@pytest.mark.parametrize("seed", range(4))
def test_every_job_ends_once_whatever_befalls_its_messages(desk, seed):
    chance, held = random.Random(seed), []
    batches = {"one": range(70), "two": range(60, 80)}
    for batch, identities in batches.items():
        desk.open(batch, identities)
    for _ in range(700):
        luck = chance.random()
        if luck < 0.5 and desk.messages:
            message = desk.messages.pop(chance.randrange(len(desk.messages)))
            desk.messages += [message] * (chance.random() < 0.1)
            if chance.random() > 0.05 and (lease := desk.claim(message, chance.choice("uvw"))):
                held.append((message, lease))
        elif luck < 0.97 and held:
            message, lease = held.pop(chance.randrange(len(held)))
            desk.commit(message, lease) if chance.random() > 0.1 else desk.crash(lease)
        elif luck > 0.995:
            chance.choice([desk.records.cancel, desk.records.retry])("two")
        elif luck > 0.992:
            desk.adopt("two", "v1", [chance.randrange(50, 80) for _ in range(20)])
        elif luck > 0.982:
            desk.recover(expire=True)
    while desk.records.open_batches():
        desk.recover(expire=True)
        desk.drain()
    for batch in batches:
        jobs = desk.records.jobs(batch)
        assert desk.records.summary(batch).counts == count_states(jobs)
        for job in jobs:
            story = [(event.what, event.stage) for event in desk.records.events(batch, job.index)]
            while ("retried", "") in story:
                story = story[story.index(("retried", "")) + 1 :]
            assert [what for what, _ in story if what in ENDS] == [job.state]
            ran = "".join(stage for what, stage in story if what == "ran")
            assert ran == ("012345" if job.state == "succeeded" else "012345"[: len(ran)])
    for name in ("leases", "outbox", "building", "line:*", "load:*", "twins:*"):
        assert not desk.records.redis.keys(PREFIX + name)


def test_a_job_goes_through_its_own_stages(desk):
    job = Job(0, SPEC, identity="a", stages=["check", "search", "build"])
    desk.records.open_batch(Summary("b", "m.yaml", "v1", 0), [job])
    assert desk.messages[0].queues == [f"graphkiln.v1.{name}" for name in job.stages]
    desk.commit(desk.messages[0], desk.claim(desk.messages[0]))
    assert desk.claim(desk.messages[1]).work.stage == "search"


@pytest.mark.parametrize("seed", range(8))
def test_redis_and_python_follow_the_rules_alike(desk, seed):
    chance, redis = random.Random(seed), desk.records.redis
    job, timeline = Job(0, SPEC, identity="a"), []
    desk.open("b", "a")

    def apply(name):
        return rules.apply(name, job, timeline)

    def facts(job):
        fields = "state", "stage", "attempts", "setbacks", "error", "output"
        return [getattr(job, name) for name in fields], bool(job.started), bool(job.finished)

    for _ in range(400):
        luck = chance.random()
        if luck < 0.02:
            assert desk.records.cancel("b") == apply("cancel")
        elif luck < 0.04:
            assert desk.adopt("b", "v1", "a") == apply("adopt")
            job.stage = 0
        elif luck < 0.2:
            assert desk.records.retry("b") == apply("retry")
        elif apply("start"):
            if redis.zadd(f"{PREFIX}outbox", {"b/0": 0}, xx=True, ch=True):  # End its pause.
                desk.recover()
            lease = desk.claim(desk.messages[-1])
            if luck < 0.25:
                desk.records.release("w", blame=False)
                apply("hand back")
            elif luck < 0.75:
                kind = chance.choice([*rules.RETRIES] * 4 + ["error"])
                failure = Failure(lease.work.stage, "It broke.", kind=kind)
                desk.records.fail(lease, failure, Event(0, "x"))
                rules.record_failure(failure, job, timeline)
            else:
                apply("advance" if desk.commit(desk.messages[-1], lease) else "succeed")
        assert facts(desk.records.job("b", 0)) == facts(job)
        if job.state == "succeeded":
            break
    logged = [e for e in desk.records.events("b", 0) if e.what in (*ENDS, "retried")]
    assert [replace(e, time=0) for e in logged] == [replace(e, time=0) for e in timeline]


def test_a_batch_that_does_not_fit_in_redis_is_refused_and_leaves_nothing(desk):
    redis = desk.records.redis
    redis.config_set("maxmemory", redis.info("memory")["used_memory"] + 1_000_000)
    try:
        with pytest.raises(UnreachableError, match="memory"), desk.records.broker.reporting():
            desk.open("b", range(20_000))
    finally:
        redis.config_set("maxmemory", 0)
    assert redis.dbsize() == 0
