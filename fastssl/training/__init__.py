"""`fastssl train`: from options to a finished run directory. Start reading at train.py."""
