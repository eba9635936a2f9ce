"""The worker loop: it runs this host's assignments and reports on them."""
