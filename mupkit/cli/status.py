"""Exit statuses."""

STATUS = {"pass": 0, "fail": 1, "inconclusive": 3}
BAD_INPUT = 2
INTERRUPTED = 130
