"""Requirements and rankings. Both parsers are cached, and raise ValueError with a caret."""

from serviced_sched.model.expressions.ranking import Ranking, parse_ranking
from serviced_sched.model.expressions.requirement import Requirement, parse_requirement

__all__ = ["Ranking", "Requirement", "parse_ranking", "parse_requirement"]
