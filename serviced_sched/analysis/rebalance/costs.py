"""What each part of a search costs. A unit is about ten microseconds."""

QUESTION = 10  # to the rules, about one instance
TIE = 2  # more, for each level of its spread and each service that it is bound to
HARD_LEVEL = 6  # more again, for each with a `max_skew`
AFFINITY = 12  # and for each term that it would join
COPIES_PER_UNIT = 2  # that are only looked up
MOVE = 80  # beside the questions that follow it
GUARD = 100  # more, in a pool that requires redundancy
REHEARSED_COPY = 10  # more, for each of the cluster's, where a loss has to be rehearsed
BATCH = 80  # of the annealer's proposals
ARRAYS = 8  # to weigh some moves at once
CELLS_PER_UNIT = 200  # of such arrays

_PER_INSTANCE = 600
_FEWEST, _MOST = 1000, 4000  # instances that are paid for


def allowance(instances: int) -> int:
    return _PER_INSTANCE * min(max(instances, _FEWEST), _MOST)
