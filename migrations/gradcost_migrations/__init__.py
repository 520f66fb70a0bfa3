"""Alembic migrations. `gradcost.store.migrate` runs them."""
