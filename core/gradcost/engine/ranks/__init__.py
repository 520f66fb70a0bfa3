"""Start and watch a group of processes that run one step together."""
