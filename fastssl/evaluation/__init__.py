"""Evaluation of frozen features: protocols, probes, cross-validation and confidence intervals."""
