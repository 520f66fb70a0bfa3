"""Jobs and their results, in SQLite or Postgres. The database is the truth about the queue."""
