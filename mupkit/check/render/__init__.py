"""A report as a table, a figure, a page and a notebook's cell."""
