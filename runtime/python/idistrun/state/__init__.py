"""Training state that the launcher keeps, so that it outlives the workers."""
