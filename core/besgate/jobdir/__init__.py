"""A job's directory, and the scripts in it. The path of one is a `jobdir`, and is stored as `home`.

`attempt_files` lists what it holds, and `model.paths` where. `job_script` is what the scheduler
runs: it takes the claim, runs the `program_script`, and records the exit status.
"""
