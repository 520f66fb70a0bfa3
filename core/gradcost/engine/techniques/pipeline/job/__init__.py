"""The `pipeline` strategy of a job: plan in the engine process, measure in one for each stage."""
