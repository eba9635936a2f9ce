"""Takes a project from this machine to a cluster: builds its images, and packs its files."""
