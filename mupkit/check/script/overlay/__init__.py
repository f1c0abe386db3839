"""A copy-on-write view of the files, for each Python process of a checked command.

A file that existed before the check is never replaced, cut or deleted. The change goes to a
stand-in in the run's own folder, and the script sees it there. New files are real, so that a
compiler can read them, and are put on record.

It runs in any Python that the command starts, and so needs only the standard library of 3.8.
"""
