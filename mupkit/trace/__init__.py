"""What a model does in one forward pass, read from the operators that it runs.

`scaling` uses this to decide where to patch, and `check` to judge a model that it did not
build. Nothing here knows muP's rules, or looks at what a layer is called.
"""
