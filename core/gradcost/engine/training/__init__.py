"""The training step that a job runs, and the loop that has it measured."""
