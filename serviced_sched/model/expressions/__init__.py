"""The two expression languages: requirements and rankings.

Both parsers are cached. They raise ValueError with a caret that points at the mistake.
"""

from serviced_sched.model.expressions.ranking import Ranking, parse_ranking
from serviced_sched.model.expressions.requirement import Requirement, parse_requirement

__all__ = ["Ranking", "Requirement", "parse_ranking", "parse_requirement"]
