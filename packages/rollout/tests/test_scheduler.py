import random

import pytest

from treadle.protocol import Request
from treadle.rollout.job import Job
from treadle.rollout.native.scheduler import Scheduler


@pytest.mark.parametrize("seed", range(200))
def test_every_job_ends_and_always_reads_the_slots_of_its_own_prefix(seed):
    """A stand-in cache stores, in each slot, the whole prefix that its keys were computed from."""
    generator = random.Random(seed)
    size, pass_tokens = generator.choice([45, 60, 300]), generator.choice([8, 20, 100])
    scheduler, cache = Scheduler(size, pass_tokens), {}
    arriving = [
        Job(Request(generator.choices([1, 2], k=generator.randint(1, 12))), limit=generator.randint(13, 45))
        for _ in range(15)
    ]
    jobs = []
    for _ in range(2000):
        while arriving and (not jobs or generator.random() < 0.4):
            jobs.append(arriving.pop())
        if not jobs:
            return
        plan = scheduler.plan(jobs[:8])
        assert 0 < len(plan.tokens) <= pass_tokens
        start = 0
        for job, path, count in zip(jobs, plan.paths, plan.counts, strict=False):
            for index in range(start, start + count):
                assert plan.tokens[index] == job.tokens[plan.positions[index]]
                cache[plan.writes[index]] = job.tokens[: plan.positions[index] + 1]
            start += count
            assert all(0 < slot <= size for slot in path)
        for job, path in zip(jobs, plan.paths, strict=False):
            assert [cache[slot] for slot in path] == [job.tokens[: end + 1] for end in range(len(path))]
        for job, last in zip(plan.ready, plan.lasts, strict=True):
            assert plan.positions[last] == len(job.tokens) - 1
            job.append(generator.choice([1, 2]), 0.0, 0)
        jobs = [job for job in jobs if len(job.tokens) < job.limit and generator.random() > 0.01]
    pytest.fail("some jobs never ended")
