"""An agent's settings, and the process that runs it."""
