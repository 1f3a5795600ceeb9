from fastssl.cli import run_script

run_script()
