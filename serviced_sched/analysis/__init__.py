"""Questions that need a search: previews, the solver, rebalancing and redundancy checks."""
