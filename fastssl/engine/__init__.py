"""The `Trainer`, its step, and the builder that assembles them from a `RunSpec`."""
