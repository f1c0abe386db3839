"""From records to findings: pure, and without torch. `verdict` calls the other modules."""
