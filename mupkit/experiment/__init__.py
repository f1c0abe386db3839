"""From a config to a check, a training run or a sweep. Nothing here prints or parses flags."""
