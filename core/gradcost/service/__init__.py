"""What the API and the workers share: the store, the broker, and where a job can run."""
