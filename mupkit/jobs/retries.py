"""See calls through a pool, and try again those that fail."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence

from mupkit.jobs.pools import Calls, Failure, Pool, Result


def run_all(
    pool: Pool[Result],
    calls: Calls,
    retries: int,
    on_retry: Callable[[str, Failure], None],
    probes: Sequence[str] = (),
) -> Iterator[tuple[str, Result | Failure]]:
    """Yield each call's name as it ends, with its result or its last failure.

    If all the `probes` fail before any call has a result, the set-up may be broken. The other calls
    are then held back while these are tried again, and not left in a queue ahead of them.
    """
    waiting, running = deque(calls), 0
    failures: Counter[str] = Counter()
    room, has_result = pool.room, False
    while waiting or running:
        if has_result:
            room = pool.room
        elif probes and all(failures[name] for name in probes):
            withdrawn = pool.withdraw() if room > len(probes) else []
            running, room = running - len(withdrawn), min(room, len(probes))
            waiting = deque(sorted([*waiting, *withdrawn], key=lambda name: name not in probes))
        batch = [waiting.popleft() for _ in range(min(len(waiting), room - running))]
        pool.start({name: calls[name] for name in batch})
        outcomes = pool.wait()
        running += len(batch) - len(outcomes)
        # Results come first, so that they are kept if a failure makes the caller give up.
        for name in sorted(outcomes, key=lambda name: isinstance(outcomes[name], Failure)):
            outcome = outcomes[name]
            if not isinstance(outcome, Failure):
                has_result = True
                yield name, outcome
                continue
            failures[name] += 1
            if outcome.is_final or failures[name] > retries:
                yield name, outcome
            else:
                on_retry(name, outcome)
                waiting.appendleft(name)
