"""The leader's decisions about the cluster network and service discovery."""
