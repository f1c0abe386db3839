import psutil

from tests.jobs.one_node import until


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def assert_end(processes):
    assert processes
    until(lambda: not any(map(is_alive, processes)), seconds=20)
