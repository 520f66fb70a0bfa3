"""The worker: claims jobs, runs each in an engine process, and saves what comes of it."""
