"""General helpers: files, folders, stored formats and their migrations, names and limits."""
