"""An agent is the process on each host. It runs the leader's loop, the worker's, or both."""
