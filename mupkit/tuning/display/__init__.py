"""Show a fit or a sweep: its tables and panels, as a page, a picture or a notebook cell."""
