"""How many seeds and steps a check takes unless it is told."""


class Default(int):
    """A number that the user left alone, and that the check may therefore raise."""


SEEDS = Default(3)
MOST_SEEDS = 9
STEPS = Default(4)
MOST_STEPS = 8
QUICK_SIZES = 3
"""The fewest that show a constant to be no pure power."""
QUICK_STEPS = 3
"""The fewest with a second backward pass, which a stale graph needs to show."""
