"""From measurements to findings. `verdict` calls the other modules."""
