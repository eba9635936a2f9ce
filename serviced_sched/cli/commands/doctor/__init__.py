"""`doctor`: probes gather facts, and pure checks turn them into findings with fixes."""
