"""`mup_setup.py`: muP in one file that needs only torch and Python 3.8.

`writer.py` and `patterns.py` make that file. The other modules are its text, and share its one
namespace.
"""
