"""Checks that the cluster can survive the loss of a host or a zone, and keeps it that way.

`losses` simulates a loss. `bounds` rules out the instances that are sure to find a host. `greedy`
and then `backtrack` search for hosts for the rest, and `solved_losses` reuses their results.
`guard` uses all of these to refuse placements.
"""
