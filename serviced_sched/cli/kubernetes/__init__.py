"""`kubernetes`: the steps that the Helm chart's pods run."""
