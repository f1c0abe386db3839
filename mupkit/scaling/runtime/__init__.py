"""The scaled step and the guard. They need only torch and Python 3.8, to run beside any trainer."""
