"""Gets this host its identity, and keeps its certificate in date."""
