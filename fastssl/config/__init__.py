"""Training options and recipes. Nothing here imports torch, so that help and option errors appear immediately."""
