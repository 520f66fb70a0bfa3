"""From measured costs to the time and the peaks of a pipeline that was not run."""
