"""A version runs one build of its image: choosing that build, and recording it."""
