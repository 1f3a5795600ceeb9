"""What a run stores on disk, and how the arguments of `train` relate to a stored run."""
