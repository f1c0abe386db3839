"""See calls through a pool, and try again those that fail."""

from collections import Counter, deque
from collections.abc import Callable, Iterator

from mupkit.jobs.pools import Calls, Failure, Pool, Result


def run_all(
    pool: Pool[Result], calls: Calls, retries: int, on_retry: Callable[[str, Failure], None]
) -> Iterator[tuple[str, Result | Failure]]:
    """Yield each call's name as it ends, with its result or its last failure."""
    waiting, running = deque(calls), 0
    failures: Counter[str] = Counter()
    while waiting or running:
        batch = [waiting.popleft() for _ in range(min(len(waiting), pool.room - running))]
        pool.start({name: calls[name] for name in batch})
        outcomes = pool.wait()
        running += len(batch) - len(outcomes)
        # Results come first, so that they are kept if a failure makes the caller give up.
        for name in sorted(outcomes, key=lambda name: isinstance(outcomes[name], Failure)):
            outcome = outcomes[name]
            if isinstance(outcome, Failure) and not outcome.is_final and failures[name] < retries:
                failures[name] += 1
                on_retry(name, outcome)
                waiting.appendleft(name)  # a broken command then shows before the rest is spent
            else:
                yield name, outcome
