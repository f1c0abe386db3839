"""Put a model under its plan, hold it there, and export it as a plain one."""
