"""Random views of a batch: their parameters are sampled on the host, and they are rendered on the device."""
