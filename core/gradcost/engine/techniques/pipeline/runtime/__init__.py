"""Run the parts that one process holds, in step with the other processes."""
